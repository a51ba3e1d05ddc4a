"""`manibench view` and the viewer, as far as no browser is needed."""

import contextlib
import dataclasses
import queue
import shutil
import socket
import sys

import numpy as np
import psutil
import pytest
import torch

from helpers import PICK_CUBE, ROOT, decode, random_actions
from manibench import cli
from manibench.baselines import load_policy
from manibench.baselines.policies.checkpoints import read_checkpoint, write_checkpoint
from manibench.cli.view.driving import DrivenEpisodes
from manibench.cli.view.episodes import PolicyEpisodes, RecordedEpisodes, RunEpisodes, wait_for_checkpoint
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import Expert, UsageError
from manibench.envs.rendering.mosaic import as_picture
from manibench.envs.tasks import TASKS
from manibench.envs.viewer.viewer import Viewer
from manibench.wrappers import ActionRepeatWrapper

LONG = (pytest.mark.slow, pytest.mark.long)
SMALL_VIEW = ["--env_kwargs", "human_render_camera_configs.width=128", "human_render_camera_configs.height=128"]


@pytest.fixture
def viewed(make_env):
    def build(*task, **arguments):
        env = make_env(*task, render_mode="human", num_threads=1, **arguments)
        return env, env.open_viewer(port=0, num_envs=env.num_envs)

    return build


def test_a_video_shows_the_view_alone_or_with_the_sensors(tmp_path, capsys):
    cli.main(["view", "PushCube-v1", "--episodes=1", f"--video={tmp_path / 'a b.mp4'}", *SMALL_VIEW])
    assert "Episode 1: success" in capsys.readouterr().out
    frames = decode(tmp_path / "a b.mp4")[0]
    assert len(frames) > 30
    assert frames.shape[1:] == (128, 128, 3)
    flags = ["--render_mode=all", "--num_envs=2", *SMALL_VIEW, "max_episode_steps=3"]
    cli.main(["view", str(PICK_CUBE), "--episodes=2", f"--video={tmp_path / 'all.mp4'}", *flags])
    assert decode(tmp_path / "all.mp4")[0].shape == (2 * 4, 128, 2 * (128 + 64), 3)


def test_a_picture_of_depth_shows_the_cube_and_the_tables_slope(make_env):
    images = make_env("PickCube-v1", obs_mode="depth+segmentation").get_obs()["sensor_data"]["base_camera"]
    ids = {body.name: number for number, body in make_env("PickCube-v1").segmentation_id_map.items()}
    picture, segments = as_picture("depth", images["depth"])[0].int(), images["segmentation"][0, ..., 0]
    rows, columns = (segments == ids["cube"]).nonzero().T
    behind = picture[rows.min() - 1, columns[rows.argmin()]]
    assert (picture[rows.min() - 1, 10] - behind).abs().max() > 60  # The table at the same depth has no outline.
    table = picture[:, 10][segments[:, 10] == ids["table-workspace"]]
    assert (table[2] - table[-1]).abs().max() > 100
    nearer = as_picture("depth", images["depth"].clamp(max=2000))[0].int()
    assert torch.equal(nearer[100:], picture[100:])  # A colour means one distance, whatever else is in view.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("PushCube-v1 --port=70000", "port must be"),
        ("PushCube-v1 --host=", "host must be"),
        ("PushCube-v1 --num_envs=65", "--num_envs must be"),
        ("PushCube-v1 --seed=-1", "--seed must be"),
        ("PushCube-v1 --output=a.h5", "--output needs --drive"),
        ("PushCube-v1 --drive --output=a.txt", "must end in .h5"),
        ("PushCube-v1 --drive --num_envs=2", "--num_envs does not go with --drive"),
        ("PushCube-v1 --render_mode=all", "--render_mode needs --video"),
        ("PushCube-v1 --video=a.mp4 --port=0", "--port is for the page"),
        ("pretrained:PushCube-v1 --drive", "--drive is for a task, and this is a checkpoint"),
        ("a.h5 --seed=0", "--seed cannot change"),
        ("a.h5 --video=a.mp4", "manibench replay"),
        ("a.h5", "a.h5 does not exist"),
        ("runs/none", "is not a run's folder"),
        (".", "no config.json"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["view", *words.split()])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_port_that_is_taken_is_an_error(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="2"):
        cli.main(["view", "PushCube-v1", f"--port={taken.getsockname()[1]}"])
    assert "cannot listen on 127.0.0.1, port" in capsys.readouterr().err


def test_it_listens_on_the_loopback_address_until_the_env_is_closed(viewed, capsys, monkeypatch):
    def listening():
        return {tuple(each.laddr) for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("It would publish the page."))
    before = listening()
    env, viewer = viewed()
    ((host, port),) = listening() - before
    assert host == "127.0.0.1"
    assert env.render() is viewer
    assert viewer.server.request_share_url() is None
    assert not viewer.closed
    with pytest.raises(UsageError, match="already has a viewer"):
        env.open_viewer(port=0)
    env.close()
    assert viewer.closed
    assert listening() == before
    assert capsys.readouterr().out == f"The viewer is at http://127.0.0.1:{port}\n"


def test_the_page_has_each_envs_own_peg_and_the_observed_images(viewed):
    env, viewer = viewed("PegInsertionSide-v1", num_envs=2, obs_mode="rgb", randomization={"distractors": 2})
    viewer._readouts.chosen_env.value = 1
    rewards = []
    for action in random_actions(env, 3):
        observation, reward, *_ = env.step(action)
        rewards.append(reward[1].item())
        env.render()
    stage, peg = viewer._stage, 1 + env.world.scene.body_names.index("peg")
    tail, head = (mesh for part, mesh in zip(stage._parts, stage._meshes, strict=True) if part.body == peg)
    middle = (tail.batched_positions + head.batched_positions) / 2 - stage._origins.numpy()
    state = env.get_state_dict()
    np.testing.assert_allclose(middle, state["actors"]["peg"][:, :3], atol=1e-5)
    np.testing.assert_allclose(head.batched_scales * (2, 1, 1), state["task"]["peg_half_sizes"], atol=1e-6)
    head_shape = env.world.scene.bodies[peg - 1].shapes[-1]
    np.testing.assert_allclose(head.batched_colors[0] / 255, head_shape.color, atol=0.5 / 255)  # Both are linear.
    for name, images in observation["sensor_data"].items():
        assert np.array_equal(viewer._readouts._images[name].image[::3, ::3], images["rgb"][1])
    steps, total, *terms = viewer._readouts._plot.data
    assert (steps.tolist(), total.tolist()) == ([1, 2, 3], rewards)
    np.testing.assert_allclose(sum(terms), rewards, atol=1e-6)
    env.reset()
    env.step(None)
    env.render()
    assert viewer._readouts._plot.data[0].tolist() == [1]


def test_every_step_is_shown_beneath_a_wrapper_that_repeats_actions(make_env):
    env = make_env(max_episode_steps=6)
    episodes = PolicyEpisodes(env, env.elapsed_steps.item, Expert(env), lambda e: ActionRepeatWrapper(e, 3), "")
    assert list(episodes.play(0)) == list(range(7))


def test_a_run_is_followed_from_checkpoint_to_checkpoint(tmp_path, make_env, capsys, monkeypatch):
    shutil.copy(ROOT / "tests/data/run_v4/config.json", tmp_path)
    trained = dataclasses.replace(read_checkpoint(PICK_CUBE), step=2000)
    blank = dataclasses.replace(
        trained, step=1000, weights={k: v * ("actor" not in k) for k, v in trained.weights.items()}
    )
    monkeypatch.setattr("time.sleep", lambda _: write_checkpoint(tmp_path / "ckpt_9.pt", blank))
    policy = load_policy(wait_for_checkpoint(tmp_path))
    env = make_env(**policy.env_kwargs)
    episodes = RunEpisodes(env, lambda: bool(env.evaluate()["success"]), policy, tmp_path)
    assert not any(episodes.play(0))
    assert episodes.caption == "ckpt_9.pt, after 1,000 steps of training"
    write_checkpoint(tmp_path / "ckpt_10.pt", trained)
    assert any(episodes.play(0))
    (tmp_path / "ckpt_11.pt").write_bytes(b"cut short")
    assert any(episodes.play(0))
    assert episodes.caption == "ckpt_10.pt, after 2,000 steps of training"
    assert "ckpt_11.pt is truncated" in capsys.readouterr().err


def test_a_trajectory_is_shown_state_by_state(tmp_path, make_env):
    cli.main(["demos", "PushCube-v1", "--count=3", f"--output={tmp_path / 'a.h5'}"])
    with TrajectoryFile(tmp_path / "a.h5") as file:
        env = make_env(**file.env_kwargs, num_envs=2)
        episodes = RecordedEpisodes(env, lambda: env.get_state_dict()["actors"]["cube"], file)
        for first, shown in ((0, (0, 1)), (2, (2, 2))):
            cubes = torch.stack(list(episodes.play(first)))
            for column, episode in enumerate(shown):
                recorded = torch.from_numpy(file.read(episode, "env_states")["actors"]["cube"])
                torch.testing.assert_close(cubes[: len(recorded), column], recorded)
        assert (episodes.after(0), episodes.after(2)) == (2, 0)


def test_a_trajectory_of_another_task_is_refused(make_env):
    with TrajectoryFile(ROOT / "tests/data/trajectory_v1.h5") as file, pytest.raises(UsageError, match="not of Stack"):
        next(RecordedEpisodes(make_env("StackCube-v1"), list, file).play(0))


def test_a_scripts_first_render_opens_the_page_and_waits_for_it(make_env, monkeypatch):
    env, opened = make_env(render_mode="human"), queue.SimpleQueue()

    def open_page(url):
        opened.put(url)
        env.viewer.server.has_been_opened = True

    monkeypatch.setattr("manibench.envs.viewer.server._USUAL_PORT", 0)
    monkeypatch.setattr("webbrowser.open", open_page)
    monkeypatch.setattr(Viewer, "follow", lambda viewer: opened.put(viewer.server.has_been_opened))
    monkeypatch.setenv("BROWSER", "any")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert (env.render().url, True) == (opened.get(timeout=60), opened.get(timeout=60))


def until_at_rest(episodes, moments):
    """How many steps that takes."""
    for steps in range(300):
        if episodes.is_waiting or next(moments, None) is None:
            return steps
    pytest.fail("The robot does not come to rest.")


@pytest.mark.parametrize("control_mode", ["pd_joint_delta_pos", pytest.param("pd_ee_delta_pos", marks=LONG)])
def test_a_cube_that_is_picked_by_hand_is_saved_and_replays_exactly(tmp_path, viewed, capsys, control_mode):
    env, viewer = viewed("PickCube-v1", control_mode=control_mode, max_episode_steps=999)
    with contextlib.closing(DrivenEpisodes(env, viewer, tmp_path / "mine.h5")) as episodes:
        (driver,), moments = episodes._drivers, episodes.play(1)
        next(moments)
        assert episodes.is_waiting
        driver._move_tool((0.1, 0.1, 0.3, 0, 1, 0, 0))
        until_at_rest(episodes, moments)
        moments = episodes.play(0)  # The first one is given up.
        next(moments)
        cube, goal = (env.world.actor(name).p[0].tolist() for name in ("cube", "goal_site"))
        for place, grip in (((*cube[:2], 0.1), 1.0), (cube, 1.0), (cube, 0.0), (goal, 0.0)):
            driver._grip.value = grip
            driver._move_tool((*place, 0, 1, 0, 0))
            until_at_rest(episodes, moments)
        with TrajectoryFile(tmp_path / "mine.h5") as file:  # It is on disk at once.
            assert [(each["episode_seed"], each["success"]) for each in file.episodes] == [(0, True)]
    cli.main(["replay", str(tmp_path / "mine.h5")])
    assert "1 repeat every recorded state exactly" in capsys.readouterr().out


@pytest.mark.parametrize(
    "env_id",
    ["PickCubeSO100-v1", "RotateValveLevel0-v1"]
    + [pytest.param(name, marks=LONG) for name in ("TwoRobotPickCube-v1", "PushT-v1")],
)
def test_a_slider_moves_its_joint_alone_and_no_success_leaves_no_file(tmp_path, viewed, env_id):
    env, viewer = viewed(env_id, max_episode_steps=999)
    with contextlib.closing(DrivenEpisodes(env, viewer, tmp_path / "mine.h5")) as episodes:
        moments = episodes.play(0)
        next(moments)
        expected = torch.cat([robot.qpos[0] for robot in env.world.robots])
        expected[0] += 0.2
        episodes._drivers[0]._move_joint(0, expected[0].item())
        assert until_at_rest(episodes, moments) > 5
        torch.testing.assert_close(
            torch.cat([robot.qpos[0] for robot in env.world.robots]), expected, atol=0.01, rtol=0
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env_id", [pytest.param(name, marks=LONG) for name in TASKS])
def test_every_task_can_be_shown_and_its_robot_holds_still_until_it_is_driven(tmp_path, viewed, env_id):
    env, viewer = viewed(env_id, max_episode_steps=999)
    with contextlib.closing(DrivenEpisodes(env, viewer, tmp_path / "mine.h5")) as episodes:
        moments = episodes.play(0)
        viewer.show([next(moments) for _ in range(11)])
        driven = env.world.robot.qpos.clone()
        until_at_rest(episodes, moments)
        env.reset(seed=0)
        for _ in range(10):
            env.step(None)
        torch.testing.assert_close(driven, env.world.robot.qpos, atol=0.02, rtol=0)
