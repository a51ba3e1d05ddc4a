"""Which checkpoints a run writes and keeps."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.policies.checkpoints import Checkpoint, numbered_checkpoints, read_checkpoint, write_checkpoint
from manibench.baselines.policies.policy import Policy
from manibench.envs import UsageError
from manibench.envs.utils.tensors import owned


class Saver:
    """Holds the run as it was at the start of the iteration, so that it can be saved at any moment."""

    def __init__(self, config: Config, folder: Path, policy: Policy, provenance: dict[str, Any]) -> None:
        self._config, self._folder, self._policy, self._provenance = config, folder, policy, provenance
        self._bounds, self._saved_at = policy.action_bounds.cpu(), time.monotonic()
        self._held: Checkpoint | None = None
        self._best: list[float] | None = None
        with contextlib.suppress(UsageError):
            self._best = read_checkpoint(folder / "best_ckpt.pt").provenance.get("score")

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._config.checkpoint_minutes

    def hold(self, iterations_done: int, training: dict[str, Any]) -> None:
        agent, step = self._policy.agent, iterations_done * self._config.batch_size
        described = (agent.spec, type(agent).__name__, self._policy.env_kwargs, self._bounds, step, self._provenance)
        self._held = Checkpoint(owned(agent.state_dict()), *described, training)

    def save(self) -> Path | None:
        """Checkpoints are numbered as in ManiSkill, by the iteration that they come before."""
        config, held = self._config, self._held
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
        if self._held is not None and self._config.save_model:
            write_checkpoint(self._folder / "final_ckpt.pt", dataclasses.replace(self._held, training=None))

    def save_if_best(self, metrics: dict[str, float]) -> None:
        """Of the policy that is held, and its evaluation."""
        score = [metrics.get(name, 0.0) for name in ("success_once", "success_at_end", "return")]
        if self._held is not None and self._config.save_model and (self._best is None or score >= self._best):
            best = dataclasses.replace(self._held, training=None, provenance=self._provenance | {"score": score})
            write_checkpoint(self._folder / "best_ckpt.pt", best)
            self._best = score
