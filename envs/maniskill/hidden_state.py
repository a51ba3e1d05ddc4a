"""What ManiSkill's tasks keep outside their states, and work out only at their own resets."""

import importlib
from typing import Any


def follow_state(env_id: str, env: Any, starts_episode: bool) -> None:
    """Work it out again from the state that ManiSkill's `env` was just given."""
    if env_id == "PlugCharger-v1":
        env.goal_pose = env.receptacle.pose * importlib.import_module("sapien").Pose(q=(0.0, 0.0, 0.0, 1.0))
    elif env_id == "TwoRobotPickCube-v1" and starts_episode:
        env.left_init_qpos = env.left_agent.robot.get_qpos()
