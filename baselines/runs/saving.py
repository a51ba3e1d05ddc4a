"""Which checkpoints a run writes and keeps."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from manibench.baselines.policies.checkpoints import Checkpoint, numbered_checkpoints, read_checkpoint, write_checkpoint
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.runs.config import RunConfig
from manibench.envs import UsageError
from manibench.envs.utils.tensors import owned


class Saver:
    """Holds the run as it was at the start of the iteration, so that it can be saved at any moment."""

    def __init__(
        self, config: RunConfig, folder: Path, policy: Policy, record: MethodRecord, provenance: dict[str, Any]
    ) -> None:
        self._config = config
        self._folder = folder
        self._policy = policy
        self._record = record
        self._provenance = provenance
        self._bounds = policy.action_bounds.cpu()
        self._saved_at = time.monotonic()
        self.held: Checkpoint | None = None
        self._best: list[float] | None = None
        with contextlib.suppress(UsageError):
            self._best = read_checkpoint(folder / "best_ckpt.pt").provenance.get("score")

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._config.checkpoint_minutes

    def hold(self, iterations_done: int, training: dict[str, Any]) -> None:
        agent = self._policy.agent
        self.held = Checkpoint(
            weights=owned(agent.state_dict()),
            spec=agent.spec,
            agent_class=type(agent).__name__,
            env_kwargs=self._policy.env_kwargs,
            action_bounds=self._bounds,
            step=iterations_done * self._config.batch_size,
            provenance=self._provenance,
            training=training,
            method=self._record,
        )

    def save(self) -> Path | None:
        """Checkpoints are numbered as in ManiSkill, by the iteration that they come before."""
        config, held = self._config, self.held
        if held is None or not config.save_model:
            return None
        path = self._folder / f"ckpt_{held.step // config.batch_size + 1}.pt"
        write_checkpoint(path, held)
        if held.step == config.num_iterations * config.batch_size:
            self.save_final()
        written = numbered_checkpoints(self._folder)
        for old in written[: written.index(path) + 1][: -config.keep_checkpoints]:
            old.unlink()
        self._saved_at = time.monotonic()
        return path

    def save_final(self) -> None:
        if self.held is not None and self._config.save_model:
            write_checkpoint(self._folder / "final_ckpt.pt", dataclasses.replace(self.held, training=None))

    def save_if_best(self, metrics: dict[str, float]) -> None:
        """Of the policy that is held, and its evaluation."""
        score = [metrics.get(name, 0.0) for name in ("success_once", "success_at_end", "return")]
        if self.held is not None and self._config.save_model and (self._best is None or score >= self._best):
            best = dataclasses.replace(self.held, training=None, provenance=self._provenance | {"score": score})
            write_checkpoint(self._folder / "best_ckpt.pt", best)
            self._best = score
