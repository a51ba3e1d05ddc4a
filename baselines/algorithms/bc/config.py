"""The settings of a run of behaviour cloning, and their defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from manibench.baselines import ranks
from manibench.baselines.algorithms.bc.agent import ActionChunks
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.flags import parse_flags
from manibench.baselines.runs.resolving import with_stored_flags
from manibench.baselines.settings import Count, Positive
from manibench.envs import UsageError

PRESET_VERSION = 2
UPDATES_IN_AN_ITERATION = 100

_PRESET: dict[str, Any] = {
    "total_timesteps": 1_280_000,
    "eval_freq": 25,
    "eval_untrained": False,
    "num_eval_envs": 32,
    "num_video_envs": 2,
    "torch_threads": 1,
    "wandb_group": "BC",
}
_FROM_PIXELS: dict[str, Any] = {"image_size": 128}


@dataclass(frozen=True, kw_only=True)
class CloningSettings:
    """Cloning."""

    learning_rate: Positive = 3e-3
    """The optimiser's first step size. It falls linearly to zero."""
    minibatch_size: Count = 256
    """Samples in each update."""


@dataclass(frozen=True, kw_only=True)
class BcConfig(CloningSettings, RunConfig):
    """Behaviour cloning of chunks of actions. A step is one sample of the demonstrations; an iteration, 100 updates."""

    algorithm = "bc"
    most_used = ("demos", "num_demos", "obs_mode", "env_kwargs", *RunConfig.most_used[1:])
    examples = (
        "--demos demos/PickCube-v1/trajectory.state.pd_joint_delta_pos.h5",
        "--demos FILE.h5 --obs_mode rgb --env_kwargs max_episode_steps=80",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.demos is None and not self.evaluate:
            raise UsageError("Give --demos FILE.h5. `manibench demos TASK --count 500 --noise 0.1` writes one.")
        for name in ("privileged", "eval_at_train_success", "save_train_video_freq"):
            if getattr(self, name) not in (None, False):
                raise UsageError(f"--{name} applies only to PPO.")
        if self.preset != "tuned" or ranks.count() > 1:
            raise UsageError("Behaviour cloning has one preset, and runs in one process.")
        if self.num_iterations < 1:
            raise UsageError(f"--total_timesteps must be at least one iteration's {self.batch_size:,} samples.")

    @property
    def batch_size(self) -> int:
        return UPDATES_IN_AN_ITERATION * self.minibatch_size


def parse_args(argv: Sequence[str] | None = None, prog: str | None = None) -> BcConfig:
    """The given flags, then those of the run to resume, the checkpoint or the demonstrations, then the preset's."""
    flags = with_stored_flags(BcConfig, parse_flags(BcConfig, _PRESET, argv, prog, ActionChunks))
    return BcConfig(**_PRESET | (_FROM_PIXELS if flags.get("obs_mode") == "rgb" else {}) | flags)
