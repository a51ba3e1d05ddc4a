"""The envs that PPO collects from."""

import math
from pathlib import Path

import gymnasium
import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.imitation import DemonstrationStarts
from manibench.baselines.evaluation.during_training import record_videos
from manibench.baselines.networks.agent import AgentSpec, Inputs
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.runs.demonstrations import Demonstrations
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.utils.memory import check_fits
from manibench.wrappers import ManiSkillVectorEnv
from manibench.wrappers.base import find_wrapper
from manibench.wrappers.task_meter import TaskMeter

_FEW_GROUPS = 5
"""Where any reset draws every env again, staggered envs reach their time limit in only this many groups."""


def start_training_env(
    env: AgentInputs, config: Config, folder: Path | None, first_iteration: int = 0, demos: Demonstrations | None = None
) -> tuple[ManiSkillVectorEnv, Inputs]:
    """The env with auto-reset and, if asked for, training videos; and its first observation."""
    wrapped: gymnasium.Env = env if demos is None else DemonstrationStarts(env, demos, config.demo_starts)
    if folder is not None and ranks.index() == 0 and config.capture_video and (every := config.save_train_video_freq):
        wrapped = record_videos(
            wrapped,
            config,
            folder / "train_videos",
            save_video_trigger=lambda step: (first_iteration + step // config.num_steps) % every == 0,
            max_steps_per_video=config.num_steps,
            save_on_reset=False,
        )
    vector = ManiSkillVectorEnv(
        wrapped,
        ignore_terminations=not config.partial_reset,
        record_metrics=True,
        recover=True,
        dump_dir=folder and folder / "diverged",
    )
    if not config.partial_reset:
        go_on_past_success(vector)
    # Each rank takes its slice of the envs that one process would have.
    first, base = ranks.index() * env.num_envs, env.base_env
    observation, _ = vector.reset(seed=config.seed + first * SEED_STRIDE)
    if config.stagger_episodes:
        groups = config.num_envs if base.draws_envs_singly else min(config.num_envs, _FEW_GROUPS)
        group = (first + torch.arange(env.num_envs)) * groups // config.num_envs
        base.elapsed_steps.copy_(group * base.max_episode_steps // groups)
    return vector, observation


def go_on_past_success(vector: ManiSkillVectorEnv) -> None:
    vector.ignore_terminations = True
    find_wrapper(vector.env, TaskMeter).ignore_terminations = True


def check_memory(spec: AgentSpec, config: Config, device: torch.device) -> None:
    """Refuse a rollout that cannot fit, before the network and the training envs are built."""
    image = math.prod(spec.image_shape or (0,))
    sample = image + 4 * (spec.state_size + spec.privileged_size + 2 * spec.action_size + 12)
    # The env holds up to four batches of observations. A minibatch's images are also held as floats, with activations.
    needed = sample * (config.batch_size + 4 * config.num_envs) + config.minibatch_size * (16 * image + 20_000)
    if config.preset == "tuned" and not config.privileged and device.type != "cpu":
        needed += 64 * image * config.num_envs  # There, the keypoints hold every pixel's scores at once.
    needs = {} if config.evaluate else {f"a rollout of {config.batch_size:,} samples": needed / ranks.count()}
    if spec.image_shape is not None and (config.preset != "tuned" or config.privileged):
        # The first dense layer has up to 256 weights for each pixel. Training adds gradients, two moments and a copy.
        height, width, _ = spec.image_shape
        needs["the network"] = 4 * 256 * height * width * (2 if config.evaluate else 7)
    check_fits(needs, device, smaller_flags(config))


def smaller_flags(config: Config) -> str:
    flags = (
        f"--num_envs ({config.num_envs}), --num_steps ({config.num_steps}), --num_eval_envs ({config.num_eval_envs})"
    )
    images = " or --image_size" if config.obs_mode == "rgb" else ""
    return f"Lower {flags}{images}, or raise --num_minibatches ({config.num_minibatches})."
