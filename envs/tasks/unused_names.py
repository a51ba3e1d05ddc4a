"""Finds what a user's task defines and nothing would read: ManiSkill's hooks, and misspelt names."""

import difflib

from manibench.envs.tasks.fields import field_defaults, is_built_in
from manibench.envs.tasks.task import Task
from manibench.envs.utils.errors import UsageError, say_once

_IN_PLACE_OF_HOOKS = {
    "`reward_terms`, with `max_reward`": ("compute_dense_reward", "compute_normalized_dense_reward", "get_reward"),
    "`evaluate`, whose `success` and `fail` are the sparse reward": ("compute_sparse_reward", "get_info"),
    "`observe` and `observe_state`": (
        "_get_obs_extra", "_get_obs_state_dict", "_get_obs_with_sensor_data", "_flatten_raw_obs", "get_obs",
    ),
    "`observe_robot`": ("_get_obs_agent", "get_proprioception"),
    "`reset`": ("_initialize_episode", "_clear_sim_state"),
    "`actors` and `articulations`": ("_load_scene", "_setup_scene"),
    "`robot` or `robots`": ("_load_agent",),
    "`supported_robots`": ("SUPPORTED_ROBOTS",),
    "`reconfigure`": ("_reconfigure", "_after_reconfigure"),
    "`appearance`": ("_load_lighting",),
    "`sensors` or `cameras`": ("_default_sensor_configs", "_setup_sensors", "_get_obs_sensor_data"),
    "`render_cameras`": ("_default_human_render_camera_configs", "_default_viewer_camera_configs", "render"),
    "`after_step`, which runs once after each control step": (
        "_before_control_step", "_after_control_step", "_before_simulation_step", "_after_simulation_step",
        "_step_action", "step",
    ),
    "`variables`, which are saved with the state": ("get_state_dict", "set_state_dict", "get_state", "set_state"),
    "the `sim_config` of `make`": ("_default_sim_config", "_set_scene_config"),
    "the `obs_mode` and `reward_mode` of `make`": ("SUPPORTED_OBS_MODES", "SUPPORTED_REWARD_MODES"),
}  # fmt: skip
_OURS = {hook: ours for ours, hooks in _IN_PLACE_OF_HOOKS.items() for hook in hooks}
_NEARLY_THE_SAME = 0.9


def check_unused_names(task: type[Task]) -> None:
    """Raise for one of ManiSkill's hooks, and warn of a name that is nearly one of ours."""
    ours = dir(next(base for base in task.__mro__ if is_built_in(base)))
    added = sorted(set(dir(task)) - set(ours) - field_defaults(task).keys())
    if hooks := [f"in place of {name}, use {_OURS[name]}" for name in added if name in _OURS]:
        raise UsageError(f"{task.__name__} has ManiSkill's hooks, which nothing calls here: {'; '.join(hooks)}.")
    for name in (name for name in added if not name.startswith("_")):
        for meant in difflib.get_close_matches(name, ours, n=1, cutoff=_NEARLY_THE_SAME):
            say_once(f"Warning: manibench does not read {task.__name__}.{name}. Did you mean {meant}?")
