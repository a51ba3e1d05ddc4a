"""A small policy-gradient script in the style of ManiSkill's users. It reports what it sees of the interface."""

import sys

import gymnasium as gym
import mani_skill.envs  # noqa: F401
import torch
from mani_skill.utils import gym_utils
from mani_skill.utils.wrappers.flatten import FlattenActionSpaceWrapper, FlattenRGBDObservationWrapper
from mani_skill.utils.wrappers.record import RecordEpisode
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv


def saw(name, value):
    if isinstance(value, dict):
        for key in sorted(value.keys() - {"reward_terms"}):
            saw(f"{name}/{key}", value[key])
    else:
        print("saw", name, (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value)


envs = gym.make(
    "PushCube-v1",
    num_envs=1,
    obs_mode="rgb",
    render_mode="all",
    render_backend="cpu",
    control_mode="pd_joint_delta_pos",
    reconfiguration_freq=None,
    max_episode_steps=4,
    human_render_camera_configs={"width": 128, "height": 128},
)
envs = FlattenRGBDObservationWrapper(envs, rgb=True, depth=False, state=True)
if isinstance(envs.action_space, gym.spaces.Dict):
    envs = FlattenActionSpaceWrapper(envs)
envs = RecordEpisode(envs, output_dir=sys.argv[1], save_trajectory=False, max_steps_per_video=4, video_fps=30)
envs = ManiSkillVectorEnv(envs, 1, ignore_terminations=True, record_metrics=True)

saw("limit", gym_utils.find_max_episode_steps_value(envs._env))
saw("spaces", [envs.single_action_space, envs.action_space, sorted(envs.single_observation_space.items())])
saw(
    "attributes",
    [envs.num_envs, envs.device, envs.unwrapped.device, envs.base_env.control_mode, envs.base_env.obs_mode],
)
saw("frame", envs.render())

policy = torch.nn.Linear(envs.single_observation_space["state"].shape[0], envs.single_action_space.shape[0])
optimizer = torch.optim.Adam(policy.parameters())
obs, info = envs.reset(seed=0)
saw("reset", {"obs": obs, "info": info})
for _ in range(4):
    distribution = torch.distributions.Normal(policy(obs["state"]), 0.5)
    action = distribution.sample()
    obs, reward, terminated, truncated, info = envs.step(action)
    optimizer.zero_grad()
    (-distribution.log_prob(action).sum(1) * reward).mean().backward()
    optimizer.step()
    saw("clock", envs.unwrapped.elapsed_steps.tolist())
saw("step", {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated, "info": info})
envs.close()
