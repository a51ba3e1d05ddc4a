"""`manibench list`"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import tyro
from PIL import Image

from manibench.baselines.evaluation.episodes import Player
from manibench.cli.actors import solver, stand_in_for_expert
from manibench.cli.layouts import action_layout, observation_layout
from manibench.cli.options import EnvOptions, TaskId
from manibench.cli.table import print_table
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.maniskill.registry import known_ids
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.fields import field_defaults
from manibench.envs.tasks.registry import TASKS, check_task_id
from manibench.envs.tasks.task import all_sensors
from manibench.envs.utils.assets import NO_MANISKILL
from manibench.envs.utils.files import atomic_path, write_text


@dataclass(frozen=True)
class Options:
    """List the tasks, or describe one."""

    task: TaskId = None
    """The task to describe, with the layouts of its observation and its action."""
    control_mode: str | None = None
    """Whose action to lay out. By default, the robot's first."""
    env_kwargs: Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...")] = ()
    """Other arguments of make() for the layouts, such as robot_uids=panda_wristcam."""
    import_module: str | None = None
    """A module, or a .py file, that registers your own task."""
    maniskill: bool = False
    """Also list the ids that only ManiSkill's backends run."""
    gallery: Path | None = None
    """Write this Markdown page, with a picture of each task in a folder of the same name beside it."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.import_module is not None:
        import_tasks(options.import_module)
    if (options.control_mode or options.env_kwargs) and options.task is None:
        raise UsageError("--control_mode and --env_kwargs apply to one task. Name it: manibench list TASK.")
    if sum(map(bool, (options.task, options.gallery, options.maniskill))) > 1:
        raise UsageError("Give only one of a task, --gallery and --maniskill.")
    if options.gallery is not None:
        folder = options.gallery.with_suffix("")
        folder.mkdir(parents=True, exist_ok=True)
        for env_id in TASKS:
            with atomic_path(folder / _picture_name(env_id)) as scratch:
                Image.fromarray(picture(env_id)).save(scratch, "jpeg", quality=85)
        write_text(options.gallery, gallery_page(folder.name))
        print(f"Wrote {options.gallery}")
    elif options.task is not None:
        print(describe(env_id := check_task_id(options.task)))
        _print_layouts(env_id, options)
    else:
        print_table(
            "Tasks", [{"id": name, **_facts(name), "goal": _text(name).partition("\n")[0]} for name in sorted(TASKS)]
        )
        if options.maniskill:
            others = ", ".join(name for name in known_ids() if name not in TASKS)
            print("\nOn physx_cpu and physx_cuda only:", others or NO_MANISKILL)


def describe(env_id: str) -> str:
    facts = " ".join(f"{name.capitalize()}: {value}." for name, value in _facts(env_id).items())
    cameras = ", ".join(f"`{camera.name}`" for camera in all_sensors(TASKS[env_id]()))
    fields = ", ".join(f"`{name}`" for name in field_defaults(TASKS[env_id]) if not name.startswith("robot_"))
    instruction = f'"{words}"' if (words := TASKS[env_id].instruction) else "none."
    return f"{_text(env_id)}\n\nInstruction: {instruction}\n{facts}\nCameras: {cameras}.\nFields: {fields or 'none'}."


def gallery_page(folder: str) -> str:
    head = (
        "# Tasks\n\n`manibench list --gallery docs/tasks.md` writes this page from the tasks' docstrings. ManiSkill "
        "defines the tasks.\nEach picture shows the scripted expert at work, or else a pretrained policy, with the "
        "sensors on the right.\n"
    )
    sections = (
        f"\n## {name}\n\n![{name}]({folder}/{_picture_name(name)})\n\n{describe(name)}\n" for name in sorted(TASKS)
    )
    return head + "".join(sections)


def picture(env_id: str) -> np.ndarray:
    """Two thirds of the way to the expert's success, or just after a reset if there is no expert."""
    views = {"width": 480, "height": 384}
    with make(
        env_id, obs_mode="rgb", render_mode="all", human_render_camera_configs=views, sim_backend="mujoco_cpu"
    ) as env:
        states = [env.get_state_dict()]
        assert isinstance(env, TaskEnv)
        if (task := env.task).has_expert() or stand_in_for_expert(env_id):
            for step in Player(env, solver(env)).steps():
                if step.info["success"] or len(states) == (task.expert_steps or task.max_episode_steps):
                    break
                states.append(env.get_state_dict())
        env.set_state_dict(states[2 * len(states) // 3])
        frames = env.render()
    return frames[0].numpy()


def _print_layouts(env_id: str, options: Options) -> None:
    changes = EnvOptions(env_kwargs=options.env_kwargs).task_changes()
    with make(
        env_id, obs_mode="state_dict", control_mode=options.control_mode, sim_backend="mujoco_cpu", **changes
    ) as env:
        assert isinstance(env, TaskEnv)
        if fields := [
            {"field": name, "value": str(getattr(env.task, name))} for name in field_defaults(type(env.task))
        ]:
            print_table("Fields, for --env_kwargs", fields)
        print_table("Observation under obs_mode=state", observation_layout(env))
        print_table(f"Action under control_mode={env.control_mode}", action_layout(env))
        print(f"\nControl modes: {', '.join(env.task.robots()[0].control_modes)}.")


def _facts(env_id: str) -> dict[str, str | int]:
    task = TASKS[env_id]()
    return {
        "robot": " + ".join(robot.articulation.name for robot in task.robots()),
        "steps": task.max_episode_steps,
        "reward": "dense" if task.has_dense_reward() else "sparse",
        "expert": f"{task.expert_steps or task.max_episode_steps} steps" if task.has_expert() else "none",
    }


def _text(env_id: str) -> str:
    return inspect.cleandoc(TASKS[env_id].__doc__ or "")


def _picture_name(env_id: str) -> str:
    return f"{env_id.replace('/', '-')}.jpg"
