"""Which checkpoints a run writes and keeps."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

from manibench.baselines.policies.checkpoints import Checkpoint, numbered_checkpoints, read_checkpoint, write_checkpoint
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.run_files import checkpoint_path
from manibench.envs import UsageError
from manibench.envs.utils.files import write_json


class Saver:
    """It is called between iterations."""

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
        self.latest: Checkpoint | None = None
        """The policy at the last `save`, without what resuming needs. Its weights are the agent's own tensors."""
        self.path: Path | None = None
        """Of the last checkpoint written."""
        self._best: list[float] | None = None
        with contextlib.suppress(UsageError):
            self._best = read_checkpoint(folder / "best_ckpt.pt").provenance.get("score")

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._config.checkpoint_minutes

    def save(self, iterations_done: int, training: dict[str, Any] | None) -> None:
        config, policy = self._config, self._policy
        self._saved_at = time.monotonic()
        self.latest = Checkpoint(
            weights=policy.agent.state_dict(),
            spec=policy.agent.spec,
            agent_class=type(policy.agent).__name__,
            env_kwargs=policy.env_kwargs,
            action_bounds=self._bounds,
            step=iterations_done * config.batch_size,
            provenance=self._provenance,
            method=self._record,
            wrapper_states=policy.wrapper_states,
        )
        if not config.save_model:
            return
        path = checkpoint_path(self._folder, iterations_done)
        write_checkpoint(path, dataclasses.replace(self.latest, training=training))
        self.path = path
        if iterations_done == config.num_iterations:
            self.save_final()
        written = numbered_checkpoints(self._folder)
        for old in written[: written.index(path) + 1][: -config.keep_checkpoints]:
            old.unlink()
        for large in self._folder.glob("large_*.*.pt"):
            if not large.name.startswith(f"large_{iterations_done + 1}."):
                large.unlink()

    def save_final(self) -> None:
        if self.latest is not None and self._config.save_model:
            self._keep_earlier_final(self.latest.step)
            write_checkpoint(self._folder / "final_ckpt.pt", self.latest)

    def _keep_earlier_final(self, step: int) -> None:
        """A run that is trained for longer has already been finished and scored once."""
        final, score = self._folder / "final_ckpt.pt", self._folder / "protocol.json"
        try:
            earlier = read_checkpoint(final).step
        except UsageError:
            return
        if earlier == step:
            return
        aside = self._folder / f"finished_at_{earlier}"
        aside.mkdir(exist_ok=True)
        if score.exists():
            moved = score.replace(aside / score.name)
            with contextlib.suppress(ValueError):
                write_json(moved, json.loads(moved.read_bytes()) | {"checkpoint": str(aside / final.name)})
        final.replace(aside / final.name)
        print(f"The policy that this run first finished with, and its score, are now in {aside}.")

    def save_if_best(self, metrics: dict[str, float]) -> None:
        """Of the policy that was last saved, and its evaluation."""
        score = [metrics.get(name, 0.0) for name in ("success_once", "success_at_end", "return")]
        if self.latest is not None and self._config.save_model and (self._best is None or score >= self._best):
            best = dataclasses.replace(self.latest, provenance=self._provenance | {"score": score})
            write_checkpoint(self._folder / "best_ckpt.pt", best)
            self._best = score
