"""Everything beside the weights that a run needs in order to carry on exactly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.rollout import Collector
from manibench.baselines.algorithms.ppo.update import Learner
from manibench.baselines.policies.checkpoints import Checkpoint, on_cpu
from manibench.envs import UsageError
from manibench.envs.utils.tensors import owned, tree_map


@dataclass(frozen=True)
class TrainingState:
    collector: Collector
    learner: Learner
    generator: torch.Generator

    def snapshot(self) -> dict[str, Any]:
        """A copy, with every rank's part. Users' layers, such as dropout, draw from torch's global generators."""
        device = self.generator.device
        generators = {"ours": self.generator.get_state(), "cpu": torch.get_rng_state()}
        generators |= {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        mine = {"generators": generators, "env": self.collector.env.snapshot()}
        parts = dict(enumerate(ranks.gather(on_cpu(mine)))) if ranks.count() > 1 else {0: mine}
        return {"optimizer": owned(self.learner.optimizer.state), "ranks": parts}

    def restore(self, path: Path, checkpoint: Checkpoint) -> None:
        training, optimizer, device = checkpoint.training or {}, self.learner.optimizer, self.generator.device
        try:
            if len(training["ranks"]) != ranks.count():
                raise UsageError(f"it has {len(training['ranks'])} ranks, and this run has {ranks.count()}")
            mine = training["ranks"][ranks.index()]
            if ("cuda" in (generators := mine["generators"])) != (device.type == "cuda"):
                raise UsageError(f"it did not learn on {device.type}")
            tree_map(torch.Tensor.copy_, optimizer.state, training["optimizer"])
            self.collector.restore(mine["env"])
            self.generator.set_state(generators["ours"])
            torch.set_rng_state(generators["cpu"])
            if device.type == "cuda":
                torch.cuda.set_rng_state(generators["cuda"], device)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot resume from {path}: {error}. Start from its weights with --checkpoint."
            ) from error
