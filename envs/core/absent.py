"""The parts of ManiSkill's envs that ours lack, each with what to use instead."""

from typing import NoReturn


class _Absent:
    """Reading it raises an `AttributeError`, so `hasattr` is false. An instance may still set one of its own."""

    def __init__(self, instead: str) -> None:
        self._instead = instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"manibench's envs have no `{self._name}`. {self._instead} See docs/maniskill.md.")


class _AbsentObject:
    """Likewise, for the names under which ManiSkill's tasks keep their objects."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(
            "manibench's envs do not keep a task's objects as attributes. Their states are in "
            "env.unwrapped.get_state_dict()['actors'], by name. On the MuJoCo backends, "
            "env.unwrapped.world.actor(NAME), such as actor('cube'), has `p` and `q`. See docs/maniskill.md."
        )


class AbsentAttributes:
    """A base class of the envs and their wrappers."""

    agent = _Absent(
        "The robot's joints are in env.unwrapped.get_state_dict()['articulations'], and on the MuJoCo backends "
        "env.unwrapped.world.robot has `qpos`, `qvel` and `tcp`."
    )
    scene = _Absent("Use env.unwrapped.get_state_dict(), or on the MuJoCo backends env.unwrapped.world.actor(NAME).")
    render_rgb_array = _Absent("Use render() with render_mode='rgb_array', or env.unwrapped.render_envs(cameras=...).")
    render_sensors = _Absent("Use render() with render_mode='sensors'.")
    get_sensor_images = _Absent("With an obs_mode such as 'rgb', use env.unwrapped.get_obs()['sensor_data'].")
    obj = cube = cubeA = cubeB = cubeC = ball = sphere = peg = tee = charger = l_shape_tool = _AbsentObject()
    box = bin = receptacle = goal_site = goal_region = goal_tee = obj_goal = valve = _AbsentObject()
