import functools
import shutil

import gymnasium
import numpy as np
import pytest
import torch

from helpers import assert_identical, assert_image, decode, edit_state, random_actions
from manibench.envs import UsageError
from manibench.envs.rendering.cpu.rasterizer import Rasterizer
from manibench.wrappers import FlattenRGBDObservationWrapper, ManiSkillVectorEnv, RecordEpisode, RenderGrid
from manibench.wrappers.flatten import flatten_rgbd

VIEW = {"render_mode": "rgb_array", "human_render_camera_configs": {"width": 96, "height": 64}}
record_videos = functools.partial(RecordEpisode, save_trajectory=False)


def solve_env(env, index):
    """Put the goal under one env's cube."""
    actors = env.get_state_dict()["actors"]
    actors["goal_region"][index, :2] = actors["cube"][index, :2]
    edit_state(env, "goal_region", slice(0, 2), actors["goal_region"][:, :2])


def test_auto_reset_keeps_the_true_final_observation(make_env):
    env, twin = (FlattenRGBDObservationWrapper(make_env(num_envs=3, obs_mode="rgbd")) for _ in range(2))
    vector, (action,) = ManiSkillVectorEnv(env, record_metrics=True), random_actions(env, 1)
    for each in (env, twin):
        solve_env(each.unwrapped, 1)
    observation, reward, terminated, truncated, info = vector.step(action)
    assert_identical(info["final_observation"], twin.step(action)[0])
    assert_identical(observation, twin.reset(options={"env_idx": [1]})[0])
    assert terminated.tolist() == info["_final_info"].tolist() == [False, True, False]
    assert (reward[1].item(), truncated.any().item(), info["elapsed_steps"].tolist()) == (1, False, [1, 0, 1])
    assert info["final_info"]["episode"].keys() == {"success_once", "return", "episode_len", "reward"}
    episode = vector.step(action)[4]["episode"]
    assert (episode["episode_len"].tolist(), episode["success_once"].any().item()) == ([2, 1, 2], False)


def test_auto_reset_does_not_reuse_images_that_a_wrapper_changed(make_env):
    def invert(observation):
        observation["sensor_data"]["base_camera"]["rgb"].bitwise_not_()
        return observation

    env = make_env(num_envs=2, obs_mode="rgb")
    vector = ManiSkillVectorEnv(gymnasium.wrappers.TransformObservation(env, invert, None))
    solve_env(env, 0)
    assert_identical(vector.step(None)[0], invert(env.get_obs()))


def test_metrics_of_whole_episodes():
    vector = ManiSkillVectorEnv("PushCube-v1", 2, ignore_terminations=True, record_metrics=True, max_episode_steps=3)
    solve_env(vector.unwrapped, 0)
    steps = [vector.step(None)]
    edit_state(vector.unwrapped, "goal_region", 1, [1.0, 1.0])
    solve_env(vector.unwrapped, 1)
    steps += [vector.step(None), vector.step(None)]
    vector.close()
    assert ["final_info" in step[4] for step in steps] == [False, False, True]
    assert not any(step[2].any() for step in steps)
    episode = steps[-1][4]["final_info"]["episode"]
    assert (episode["success_once"].tolist(), episode["success_at_end"].tolist()) == ([True, True], [False, True])
    torch.testing.assert_close(episode["return"], sum(step[1] for step in steps))
    torch.testing.assert_close(episode["reward"], episode["return"] / 3)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, {"state": (25,), "rgb": (128, 128, 3), "depth": (128, 128, 1)}),
        ({"depth": False, "state": False}, {"rgb": (128, 128, 3)}),
        ({"sep_depth": False}, {"state": (25,), "rgbd": (128, 128, 4)}),
    ],
)
def test_flattening(make_env, options, shapes):
    env = FlattenRGBDObservationWrapper(make_env(num_envs=2, obs_mode="rgbd"), **options)
    observation, _ = env.reset(seed=0)
    assert {key: value.shape[1:] for key, value in observation.items()} == shapes
    assert {key: space.shape for key, space in env.unwrapped.single_observation_space.items()} == shapes
    assert env.observation_space.contains({key: value.numpy() for key, value in observation.items()})


def test_flattening_names_what_it_cannot_do(make_env):
    with pytest.raises(UsageError, match="obs_mode"):
        FlattenRGBDObservationWrapper(make_env())
    cameras = {name: {"rgb": torch.zeros(1, size, size, 3)} for name, size in (("base", 8), ("hand", 4))}
    with pytest.raises(UsageError, match="base is 8x8, hand is 4x4"):
        flatten_rgbd({"sensor_data": cameras}, rgb=True, depth=False, state=False)


def test_the_grid_shows_the_chosen_envs_and_cameras_in_rows(make_env):
    env = make_env(num_envs=6, obs_mode="rgb", **VIEW)
    grid, images = RenderGrid(env, [5, 0, 3], ["base_camera"], columns=2).render(), env.get_obs()["sensor_data"]
    assert_image(grid, (256, 256, 3))
    tiles = grid.view(2, 128, 2, 128, 3).transpose(1, 2).flatten(0, 1)
    assert_identical(tiles[:3], images["base_camera"]["rgb"][[5, 0, 3]])
    assert not tiles[3].any()


def test_captions_follow_each_envs_state(make_env):
    env = RenderGrid(make_env(num_envs=2, render_mode="rgb_array"), captions=True)
    solve_env(env.unwrapped, 1)
    env.step(None)
    assert [text for text, _ in env._caption_texts(env.env_idx)][1] == "step 1   reward 1.00   success"
    grid, plain = env.render(), torch.cat(list(env.unwrapped.render()), dim=1)
    assert_identical(grid[40:], plain[40:])
    brightest = [grid[10:28, left + 6 : left + 160].flatten(0, 1).amax(0).tolist() for left in (0, 512)]
    assert brightest == [[255, 255, 255], [120, 255, 140]]


def test_a_video_is_h264_that_browsers_play_and_matches_render(make_env, tmp_path):
    base = make_env(render_mode="rgb_array", human_render_camera_configs={"width": 201, "height": 151})
    env = record_videos(base, tmp_path / "-vidéos: $HOME", video_fps=12)
    expected = [base.render()[0]]
    for action in random_actions(env, 6).sign():
        env.step(action)
        expected.append(base.render()[0])
    env.close()
    env.close()
    (path,) = env.output_dir.iterdir()
    frames, stream = decode(path)
    assert path.name == "0.mp4"
    assert all(word in stream for word in ("h264", "yuv420p", " 12 fps"))
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert frames.shape == (7, 152, 202, 3)
    errors = abs(frames[:, None, :151, :201].astype(float) - np.stack(expected)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(7))
    assert errors.diagonal().max() < 5


def test_videos_are_cut_by_length_trigger_and_reset(make_env, tmp_path):
    def frame_counts(env, steps, reset_at=()):
        for step in range(steps):
            if step in reset_at:
                env.reset()
            env.step(None)
        env.close()
        return {path.name: len(decode(path)[0]) for path in env.output_dir.iterdir()}

    triggered = record_videos(
        make_env(num_envs=2, **VIEW), tmp_path / "a", max_steps_per_video=3, save_video_trigger=lambda step: step >= 2
    )
    assert frame_counts(triggered, 7, reset_at=[3]) == {"0.mp4": 4, "1.mp4": 3}
    assert frame_counts(record_videos(make_env(**VIEW), tmp_path / "b"), 5, reset_at=[0, 1]) == {"0.mp4": 2, "1.mp4": 5}
    careful = record_videos(make_env(**VIEW), tmp_path / "b", avoid_overwriting_video=True)
    assert frame_counts(careful, 2) == {"0.mp4": 2, "1.mp4": 5, "2.mp4": 3}


def test_recording_draws_only_the_envs_that_it_shows(make_env, tmp_path, monkeypatch):
    counts, draw = [], Rasterizer.draw
    monkeypatch.setattr(
        Rasterizer, "draw", lambda self, frame, *rest: counts.append(len(frame["poses"])) or draw(self, frame, *rest)
    )
    with record_videos(make_env(num_envs=100, **VIEW), tmp_path, env_idx=[7, 50]) as env:
        env.step(None)
    assert set(counts) == {2}  # For the camera, and for each light that casts a shadow.


def test_recording_names_what_it_cannot_do(make_env, tmp_path):
    with pytest.raises(UsageError, match="render_mode"):
        record_videos(make_env(), tmp_path)
    with pytest.raises(UsageError, match="render_substeps"):
        record_videos(make_env(**VIEW), tmp_path, render_substeps=True)
    with record_videos(make_env(**VIEW), tmp_path / "inside") as env:
        env.step(None)
        with pytest.raises(UsageError, match="path"):
            env.flush_video("../outside")
    assert [path.name for path in tmp_path.rglob("*.mp4")] == ["0.mp4"]


def test_an_encoder_failure_is_an_error(make_env, tmp_path, monkeypatch):
    env = record_videos(make_env(**VIEW), tmp_path)
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda: shutil.which("false"))
    with pytest.raises(OSError, match="ffmpeg could not write"), env:
        env.step(None)
    assert not list(tmp_path.iterdir())
