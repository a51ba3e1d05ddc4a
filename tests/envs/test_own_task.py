"""The tutorial's task, the mistakes that can be made in one, and the commands that show tasks."""

import re
import shutil

import pytest
import torch

from helpers import ROOT, read_metrics, register_scene, run_ppo
from manibench import cli
from manibench.cli.listing import gallery_page
from manibench.cli.parity.episodes import play_expert
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.scene.description import Articulation, Box, Link, Pose
from manibench.envs.tasks import TASKS
from manibench.envs.utils.assets import installed_maniskill

EXAMPLE = ROOT / "examples/drawer/open_drawer.py"


def test_the_example_is_solved_by_its_expert_and_its_state_moves(make_env):
    import_tasks(EXAMPLE)
    env, other = (make_env("OpenDrawer-v0", num_envs=4, obs_mode="state+segmentation", opening=0.09) for _ in range(2))
    episodes = play_expert(env, env, seed=1)
    assert episodes.success_once.all()
    assert max(info["pull"].max() for info in episodes.infos) > 0.5
    moved = episodes.states[-1]["actors"]["gem"] - episodes.states[0]["actors"]["gem"]
    assert moved[:, 0].max() < -0.07  # It rides in the drawer.
    other.set_state_dict(episodes.states[-1])
    assert other.evaluate()["success"].all()
    seen = other.get_obs()["sensor_data"]["base_camera"]["segmentation"].unique().tolist()
    assert {"rod", "drawer", "gem"} <= {other.segmentation_id_map[index].name for index in seen if index}


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    flags = [f"--import_module={EXAMPLE}", "--env_id=OpenDrawer-v0", "--total_timesteps=70_000", "--no_capture_video"]
    rows = read_metrics(run_ppo("state", tmp_path, *flags, "--num_eval_envs=32", "--eval_freq=100", tiny=False))
    assert rows[-1]["eval/return"] > 2 * rows[0]["eval/return"]


@pytest.fixture
def tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/custom_tasks.md").read_text()
    (tmp_path / "tutorial.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    import_tasks(tmp_path / "tutorial.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id",
    ["PickSmallCube-v0", "LiftCube-v0", "MyArmPickCube-v0", "CubeInBowl-v0"],
)
def test_the_tutorials_tasks_are_solved(tutorial, make_env, env_id):
    env = make_env(env_id, num_envs=16)
    assert play_expert(env, env, seed=0).success_once.sum() >= 13


def test_the_tutorials_cameras_see_the_hand_and_the_cube(tutorial, make_env):
    env = make_env("PickSmallCube-v0", obs_mode="segmentation")
    for camera, images in env.get_obs()["sensor_data"].items():
        seen = {env.segmentation_id_map[index].name for index in images["segmentation"].unique().tolist() if index}
        assert "cube" in seen, camera
    assert "panda_leftfinger" in seen


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (EXAMPLE.name, 'world.actor("gem")', 'world.actor("jem")', "actor 'jem'. Did you mean 'gem'"),
        (EXAMPLE.name, '"cabinet/drawer"', '"cabinet/draw"', "Did you mean 'cabinet/drawer'"),
        (EXAMPLE.name, '"cabinet/drawer"', '"cabinet/case"', "not measured.*contact_pairs"),
        (EXAMPLE.name, 'tcp_link="rod"', 'tcp_link="tip"', "link of gantry 'tip'"),
        (EXAMPLE.name, '("x", "y", "z")', '("x", "y")', "must drive the joints"),
        (
            EXAMPLE.name,
            "cabinet.qpos[:, 0] >=",
            "cabinet.qpos >=",
            r"'success' as a bool tensor \[num_envs\], got.*\[num_envs, 1\]",
        ),
        (
            EXAMPLE.name,
            "qpos[:, 0] / self.opening",
            "qpos / self.opening",
            "reward term 'reach' must be|reward term 'open'",
        ),
        (
            EXAMPLE.name,
            '"tcp_pos": world.robot.tcp.p',
            '"tcp_pos": world.robot.tcp.p[0]',
            r"'tcp_pos' from observe.*got \[3\]",
        ),
        (
            EXAMPLE.name,
            "root.set_pose(spot)",
            "root.set_pose(spot[:, :2])",
            r"position must have shape \[num_envs, 3\]",
        ),
        (EXAMPLE.name, "0.0, 0.011)", "0.0, 0.004)", "cabinet/drawer and gem overlap"),
        (EXAMPLE.name, ', kind="kinematic"', "", "is fixed, so it cannot be moved"),
        (EXAMPLE.name, "gem.obj", "jewel.obj", "jewel.obj, does not exist"),
        (EXAMPLE.name, "(0.06, 0.074, 0.004)", "(0.06, 0.074)", "half_size of cabinet/case must have 3"),
        (EXAMPLE.name, 'Actor("gem", (gem,))', 'Actor("gem", gem)', "shapes of gem must be a tuple"),
        (EXAMPLE.name, 'Actor("gem"', 'Actor("ground"', "two bodies are named 'ground'"),
        (EXAMPLE.name, "    max_episode_steps = 50\n", "", "max_episode_steps"),
        (EXAMPLE.name, "def observe_state", "def observe_all", "observe_state"),
        (EXAMPLE.name, "OpenDrawer-v0", "PushCube-v1", "manibench's own tasks"),
        ("arm.urdf", "</robot>", "", r"URDF .*arm\.urdf"),
        ("arm.urdf", '<child link="rod"/>', '<child link="pole"/>', r"URDF .*arm\.urdf"),
        ("gem.obj", "v 0 0 1", "v 0 0 0", r"gem\.obj is not a solid"),
    ],
)
def test_a_mistake_is_named_at_construction(tmp_path, file, old, new, message):
    folder = shutil.copytree(EXAMPLE.parent, tmp_path / "my täsk")
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))

    def build():
        import_tasks(folder / EXAMPLE.name)
        make("OpenDrawer-v0", num_envs=1024)

    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize("resized", ["root", "welded"])
def test_a_resizable_link_that_is_welded_to_the_world_is_refused(make_env, resized):
    def shelf(kind):
        links = [
            Link(name, parent, shapes=(Box((0.02, 0.02, 0.02)),), resizable=name == resized)
            for name, parent in (("root", None), ("welded", "root"))
        ]
        members = {
            "articulations": lambda self: (Articulation("shelf", tuple(links), Pose((0.3, 0.3, 0.3)), kind=kind),),
            "boxes": lambda self, world: {f"shelf/{resized}": torch.full((world.num_envs, 1, 6), 0.02)},
        }
        return make_env(register_scene(**members))

    shelf("kinematic")
    with pytest.raises(UsageError, match=f"shelf/{resized} is resizable.*kind='kinematic'"):
        shelf("fixed")


def test_list_shows_every_task_and_describes_one(capsys):
    cli.main(["list", f"--import_module={EXAMPLE}", "--maniskill"])
    listed = capsys.readouterr().out
    assert all(name in listed for name in (*TASKS, "OpenDrawer-v0"))
    assert ("PickSingleYCB-v1" if installed_maniskill() else "pip install mani-skill") in listed
    cli.main(["list", "PlugCharger-v1"])
    assert re.search(r"0\.5 mm.*Steps: 200\. Reward: sparse.*hand_camera", capsys.readouterr().out, re.S)


def test_the_gallery_is_that_of_todays_docstrings():
    assert (ROOT / "docs/tasks.md").read_text() == gallery_page("tasks")
    assert {path.stem for path in (ROOT / "docs/tasks").iterdir()} == TASKS.keys()
