"""Everything beside the weights that a run needs in order to carry on exactly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.rollout import Collector
from manibench.baselines.algorithms.ppo.update import Learner
from manibench.baselines.policies.checkpoints import Checkpoint, on_cpu
from manibench.baselines.runs.demonstrations import check_same_demos
from manibench.envs import UsageError
from manibench.envs.utils.tensors import owned


@dataclass(frozen=True)
class TrainingState:
    collector: Collector
    learner: Learner
    generator: torch.Generator
    keeps_observation: bool = False
    """Whether to save it, as a user's wrapper may not be able to give it again."""
    demos_digest: str | None = None

    def snapshot(self) -> dict[str, Any]:
        """A copy, with this rank's part alone. Users' layers, such as dropout, draw from torch's global generators."""
        device = self.generator.device
        generators = {"ours": self.generator.get_state(), "cpu": torch.get_rng_state()}
        generators |= {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        mine: dict[str, Any] = {"generators": generators, "env": self.collector.env.snapshot()}
        if self.keeps_observation:
            mine["observation"] = owned(self.collector.observation)
        if self.collector.memory.numel():
            mine["memory"] = self.collector.memory.clone()
        return {
            "optimizer": owned(self.learner.optimizer.state),
            "ranks": {ranks.index(): mine},
            "demos": self.demos_digest,
        }

    def restore(self, path: Path, checkpoint: Checkpoint) -> None:
        training, optimizer, device = checkpoint.training or {}, self.learner.optimizer, self.generator.device
        try:
            if len(training["ranks"]) != ranks.count():
                raise UsageError(f"it has {len(training['ranks'])} ranks, and this run has {ranks.count()}")
            check_same_demos(training, self.demos_digest)
            mine = training["ranks"][ranks.index()]
            if ("cuda" in (generators := mine["generators"])) != (device.type == "cuda"):
                raise UsageError(f"it did not learn on {device.type}")
            optimizer.restore(training["optimizer"])
            observation = self.collector.env.restore(mine["env"])
            self.collector.observation = mine["observation"] if self.keeps_observation else observation
            if self.collector.memory.numel():
                self.collector.memory = mine["memory"].to(device)
            self.generator.set_state(generators["ours"])
            torch.set_rng_state(generators["cpu"])
            if device.type == "cuda":
                torch.cuda.set_rng_state(generators["cuda"], device)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot resume from {path}: {error}. Start from its weights with --checkpoint."
            ) from error


def with_all_ranks(snapshot: dict[str, Any]) -> dict[str, Any]:
    """The snapshot as a checkpoint holds it. Every rank must call this."""
    return snapshot | {"ranks": dict(enumerate(ranks.gather(on_cpu(snapshot["ranks"][ranks.index()]))))}
