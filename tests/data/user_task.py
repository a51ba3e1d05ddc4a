"""A user's own ManiSkill task."""

from mani_skill.envs.tasks.tabletop.push_cube import PushCubeEnv
from mani_skill.utils.registration import register_env


@register_env("AlwaysFails-v0", max_episode_steps=3)
class AlwaysFails(PushCubeEnv):
    def evaluate(self):
        success = super().evaluate()["success"]
        return {"success": success, "fail": ~success, "attempts": 1}
