"""From the arguments of one of our tasks to those that ManiSkill takes for it."""

from typing import Any

from manibench.envs.native.settings import MUJOCO_SIM_CONFIG
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import field_defaults
from manibench.envs.utils.plain import plain


def for_maniskill(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without what only we have, and without a task's own defaults, some of which ManiSkill's task does not accept."""
    task = TASKS.get(arguments["env_id"])
    defaults = plain(field_defaults(task)) if task else {}
    kept = {k: v for k, v in arguments.items() if k != "randomization" and (k not in defaults or defaults[k] != v)}
    if "sim_config" in kept:
        kept["sim_config"] = {key: value for key, value in kept["sim_config"].items() if key not in MUJOCO_SIM_CONFIG}
    return kept
