"""Behaviour cloning, from state or pixels: `python baselines/bc.py --demos FILE.h5`. `--help` lists the flags."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from manibench.baselines import (
    ActionChunks,
    Agent,
    AgentSpec,
    Cloner,
    Count,
    Method,
    Positive,
    Result,
    RunConfig,
    default_agent,
    parse_config,
    plain_errors,
    started,
)
from manibench.envs import UsageError

UPDATES_IN_AN_ITERATION = 100

PRESET: dict[str, Any] = {
    "total_timesteps": 1_280_000,
    "eval_freq": 25,
    "eval_untrained": False,
    "num_eval_envs": 32,
    "num_video_envs": 2,
    "torch_threads": 1,
    "wandb_group": "BC",
}


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Behaviour cloning.

    A step is one sample of the demonstrations, and an iteration is 100 updates.
    """

    learning_rate: Positive = 3e-3
    """The optimiser's first step size. It falls linearly to zero."""
    minibatch_size: Count = 256
    """Samples in each update."""

    algorithm = "bc"
    preset_versions: ClassVar = {"tuned": 2}
    most_used = ("demos", "num_demos", "obs_mode", "env_kwargs", *RunConfig.most_used[1:])
    examples = (
        "--demos demos/PickCube-v1/trajectory.state.pd_joint_delta_pos.h5",
        "--demos FILE.h5 --obs_mode rgb --env_kwargs max_episode_steps=80",
    )

    @classmethod
    def with_preset(cls, flags: dict[str, Any], sim_backend: str, device: torch.device) -> dict[str, Any]:
        return PRESET | ({"image_size": 128, "encoder": "keypoints"} if flags.get("obs_mode") == "rgb" else {}) | flags

    @property
    def batch_size(self) -> int:
        return UPDATES_IN_AN_ITERATION * self.minibatch_size

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("privileged", "eval_at_train_success", "save_train_video_freq"):
            if getattr(self, name) not in (None, False):
                raise UsageError(f"--{name} applies only to PPO.")


def train(
    config: Config,
    *,
    make_agent: Callable[[AgentSpec], Agent] = default_agent,
    method: Method | type[Method] | None = None,
) -> Result:
    """Clone `config.demos`, or with `config.evaluate` only evaluate a checkpoint.

    The network is that of `ActionChunks`, unless `make_agent` or `method` gives your own.
    """
    if config.demos is None and not config.evaluate:
        raise UsageError("Give --demos FILE.h5. `manibench demos TASK --count 500 --noise 0.1` writes one.")
    if method is None and make_agent is default_agent:
        method = ActionChunks
    with started(config, method, make_agent=make_agent) as run:
        if (demos := run.demos) is None:
            return run.evaluate()
        print(describe(demos.lengths, time_limit=run.task.max_episode_steps))
        # With the absolute error, the few steps at which a gripper closes are outvoted, and it never does.
        cloner = Cloner(run.agent, demos, run.generator, torch.nn.functional.mse_loss, config.minibatch_size)
        if run.starts_untrained:
            demos.fit_normalizers(run.agent)
            cloner.start_at_mean_action()
        run.keep(optimizer=cloner.step)

        for progress in run.iterations():
            learning_rate = config.learning_rate * (1 - progress)
            run.log(cloner.learn([learning_rate] * UPDATES_IN_AN_ITERATION), group="losses")
            run.log({"learning_rate": learning_rate}, group="charts")
    return run.result


def describe(lengths: list[int], time_limit: int) -> str:
    text = f"Cloning {len(lengths):,} demonstrations, of {statistics.median(lengths):.0f} steps at the median."
    if too_long := sum(length > time_limit for length in lengths):
        text += (
            f" {too_long:,} of them pass the time limit of {time_limit} steps. For a longer one, which is reported as "
            f"a departure from the protocol, add --env_kwargs max_episode_steps={max(lengths)}."
        )
    return text


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(parse_config(Config, argv, prog, method=ActionChunks))


if __name__ == "__main__":
    main()
