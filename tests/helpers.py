import json
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch

from manibench.baselines import Minibatches, ppo, ppo_rgb
from manibench.envs.tasks import TASKS, TabletopTask, register_task, table_and_floor
from manibench.envs.utils.assets import installed_maniskill
from manibench.envs.utils.tensors import leaves, tree_map

ROOT = Path(__file__).parent.parent
PICK_CUBE = ROOT / "tests/data/pick_cube_policy.pt"
SCRIPTS = {"state": ROOT / "baselines/ppo.py", "rgb": ROOT / "baselines/ppo_rgb.py"}
WARP_DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
QUICK_TASKS = ("PushCube-v1", "PegInsertionSide-v1", "PickCubeSO100-v1", "TwoRobotPickCube-v1")
"""Between them they have a wrist camera, geometry that varies, another robot, and two robots."""
_LIKE_ANOTHER_LEVEL = re.compile("RotateValveLevel[1-3]|TriFingerRotateCubeLevel[1-4]")


def tier(env_id, quick=QUICK_TASKS):
    """The marks for one task's test. CI takes only some levels of a family, between them with all of its code."""
    if env_id in quick:
        return ()
    return (pytest.mark.slow, pytest.mark.long) if _LIKE_ANOTHER_LEVEL.match(env_id) else (pytest.mark.slow,)


EVERY_TASK = [pytest.param(name, marks=tier(name)) for name in TASKS]
EVERY_TASK_SLOWLY = [pytest.param(name, marks=tier(name, quick=())) for name in TASKS]
TASKS_WITH_EXPERTS = [each for each in EVERY_TASK if TASKS[each.values[0]].has_expert()]
NEEDS_MANISKILL = pytest.mark.skipif(not installed_maniskill(), reason="The mani-skill package is not installed.")
TINY = ["--num_envs=4", "--num_steps=4", "--num_minibatches=2", "--total_timesteps=32", "--num_eval_envs=2"]
TINY += ["--eval_untrained", "--protocol_episodes=0"]


def run_ppo(obs_mode, run_dir, *flags, tiny=True, name="run"):
    """Run a script's `main` in this process, and return the run's folder. Later flags win."""
    script = ppo if obs_mode == "state" else ppo_rgb
    script.main([*(TINY if tiny else []), f"--run_dir={run_dir}", f"--exp_name={name}", *flags])
    return Path(run_dir) / name


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def decode(path):
    """The frames [n, height, width, 3], and ffmpeg's line about the stream."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", f"file:{path}", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True)
    stream = re.search(r"Video: .*?, (\d+)x(\d+).*", process.stderr.decode(errors="replace"))
    return np.frombuffer(process.stdout, np.uint8).reshape(-1, int(stream[2]), int(stream[1]), 3), stream[0]


def random_actions(env, steps, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.rand(steps, env.num_envs, gymnasium.spaces.flatdim(env.single_action_space), generator=generator) * 2 - 1
    )


def minibatches(rollout, advantages, config, generator, agent_with_memory=None):
    cutter = Minibatches(agent_with_memory, generator, config.num_minibatches, standardise_advantages=False)
    return map(cutter.select, cutter.of(rollout, advantages, config.update_epochs))


def rows(tree, index):
    return tree_map(lambda leaf: leaf[index], tree)


def assert_identical(first, second):
    assert len(list(leaves(first))) == len(list(leaves(second)))
    tree_map(lambda a, b: torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False), first, second)


def assert_image(image, shape, dtype=torch.uint8):
    assert type(image) is torch.Tensor
    assert (image.layout, image.is_nested, image.is_contiguous()) == (torch.strided, False, True)
    assert (tuple(image.shape), image.dtype) == (tuple(shape), dtype)


def edit_state(env, name, columns, values):
    """Overwrite some columns of one actor's or robot's state."""
    state = env.get_state_dict()
    group = state["actors"] if name in state["actors"] else state["articulations"]
    group[name][:, columns] = torch.as_tensor(values, dtype=torch.float32).to(env.device)
    env.set_state_dict(state)


def register_scene(name="Scene-v0", actors=(), **members):
    """A task with these actors on the table, and nothing to do. `members` replace its methods and attributes."""
    usual = {
        "max_episode_steps": 50,
        "actors": lambda self: (*table_and_floor(), *actors),
        "reset": lambda self, world, rng: self.reset_robot(world, rng),
        "evaluate": lambda self, world: {"success": world.robot.qpos[:, 0] > 99},
        "observe_state": lambda self, world, info: {},
    }
    register_task(name)(type("Scene", (TabletopTask,), usual | members | {"__module__": "mine"}))
    return name
