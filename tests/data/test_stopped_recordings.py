"""A recording is whole, or says that it is not, whenever it is stopped."""

import contextlib
import errno
import gc
import itertools
import os
import shutil
import signal
import sys

import numpy as np
import pytest
import torch

from helpers import ROOT, assert_identical, run_python
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.writer import TrajectoryWriter, describe_recording
from manibench.envs import UsageError
from manibench.envs.utils.files import Scratch
from manibench.wrappers import ManiSkillVectorEnv, TrajectoryDataset
from recordings import command, demos, episodes_of, load, recorder, refusal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="They need fork, SIGKILL and limits on a file's size.")

NOISE = np.random.default_rng(0).random((6, 300), np.float32)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write_six(path, header, on_commit=lambda: None):
    """As a command does, two episodes at a time."""
    with TrajectoryWriter(path, header) as writer:
        while writer.count < 6:
            for row in NOISE[writer.count : writer.count + 2]:
                writer.add({"actions": row}, {"elapsed_steps": 300})
            writer.commit()
            on_commit()


def assert_six(path):
    assert_identical(torch.stack([each["actions"] for each in load(path)[0]]), torch.from_numpy(NOISE))


@contextlib.contextmanager
def files_limited_to(size):
    """A write past this size fails, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def header(make_env):
    return describe_recording(make_env(), {"name": "test"})


def test_after_a_kill_at_any_change_to_the_disk_the_same_job_finishes_and_leaves_nothing_else(header, tmp_path):
    """A copy of the folder, made just before each change, is what a kill there leaves: files, and no locks."""
    live, copies, commits, watching = tmp_path / "live", [], [], [True]
    live.mkdir()

    def copy(event, _):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and watching:
            watching.clear()
            copies.append((shutil.copytree(live, tmp_path / str(len(copies))), 2 * len(commits)))
            watching.append(True)

    sys.addaudithook(copy)
    try:
        write_six(live / "t.h5", header, lambda: commits.append(True))
    finally:
        watching.clear()
    states = {tuple(sorted(str(each.relative_to(f)) for each in f.rglob("*"))): (f, count) for f, count in copies}
    assert len(states) > 15
    for folder, committed in states.values():
        path, added = folder / "t.h5", []
        if path.exists():
            assert_six(path)
        else:
            with pytest.raises(UsageError, match="is unfinished" if committed else "is unfinished|does not exist"):
                TrajectoryFile(path)
        is_done = path.exists() and not (folder / "t.unfinished").exists()
        with pytest.raises(UsageError, match="already exists") if is_done else contextlib.nullcontext():
            write_six(path, header, lambda added=added: added.append(True))
        assert 2 * len(added) <= 6 - committed
        assert_six(path)
        assert names(folder) == ["t.h5", "t.json"]


def test_a_full_disk_at_any_size_is_an_error_and_the_same_job_then_finishes(header, tmp_path):
    kept = set()
    for size in itertools.count(100, 700):
        path = tmp_path / str(size) / "t.h5"
        try:
            with files_limited_to(size):
                write_six(path, header)
            break
        except OSError as error:
            assert (error.errno, error.filename) == (errno.EFBIG, str(path))
        assert set(names(path.parent)) <= {"t.unfinished"}
        kept.add(len(list(path.parent.glob("*/*.h5"))))
        write_six(path, header)
        assert_six(path)
    assert_six(path)
    assert kept == {0, 3}  # It failed in a part, and in joining them.


def test_a_recorder_keeps_in_memory_what_a_full_disk_refused(make_env, tmp_path):
    env = recorder(make_env(num_envs=2), tmp_path)
    env.step(torch.zeros(2, 8))
    with files_limited_to(3000), pytest.raises(OSError, match=r"t\.h5"):
        env.reset()
    env.reset()
    env.step(torch.ones(2, 8))
    env.close()
    assert [each["actions"].mean() for each in load(tmp_path / "t.h5")[0]] == [0, 0, 1, 1]


def test_a_killed_recorders_episodes_are_read_and_joined_and_its_scratch_is_removed(
    tmp_path, capsys, monkeypatch, make_env
):
    monkeypatch.setenv("MANIBENCH_CACHE_DIR", str(cache := tmp_path / "cache"))
    script = f"""
import os, torch
from manibench.envs import make
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode, TrajectoryDataset
env = make("PushCube-v1", num_envs=3, max_episode_steps=2, render_mode="sensors")
env = ManiSkillVectorEnv(RecordEpisode(env, "out", trajectory_name="t"))
for step in range(5):
    env.step(torch.full((3, 8), step / 8))
os.environ["MANIBENCH_CACHE_DIR"] = {str(cache)!r}
dataset = TrajectoryDataset("out/t.h5")
os.kill(os.getpid(), 9)
"""
    variables = {name: value for name, value in os.environ.items() if name != "MANIBENCH_CACHE_DIR"}
    assert run_python("-c", script, cwd=tmp_path, env=variables).returncode == -signal.SIGKILL
    path = tmp_path / "out/t.h5"
    assert (path.exists(), bool(names(cache)), bool(list(path.parent.glob(".video*")))) == (False, True, True)

    dataset = TrajectoryDataset(path)
    assert [dataset[i]["action"][0] * 8 for i in range(len(dataset))] == [0, 1] * 3 + [2, 3] * 3
    assert "is unfinished, with 6 episodes" in capsys.readouterr().err
    del dataset
    assert names(cache) == []

    monkeypatch.delenv("MANIBENCH_CACHE_DIR")
    assert "6 episodes" in command(capsys, "join", path)
    assert [len(each["obs"]) for each in load(path)[0]] == [3] * 6
    TrajectoryFile(path).close()
    assert "was cut short" in capsys.readouterr().err
    with recorder(make_env(render_mode="sensors"), path.parent, save_trajectory=False, save_video=True) as env:
        env.step(None)
    assert names(path.parent) == ["0.mp4", "t.h5", "t.json"]


def test_a_living_processs_scratch_is_left_alone(tmp_path):
    with Scratch(tmp_path / "[a]") as first:
        first.write_text("mine")
        with Scratch(tmp_path / "[a]"):
            assert first.read_text() == "mine"
    assert names(tmp_path) == []


@pytest.mark.parametrize("ending", ["close", "error", "dropped"])
def test_only_a_recorder_that_is_closed_in_peace_passes_for_whole(make_env, tmp_path, capsys, ending):
    env = recorder(make_env(max_episode_steps=1), tmp_path)
    ManiSkillVectorEnv(env).step(torch.zeros(8))
    if ending == "close":
        env.close()
    elif ending == "error":
        with contextlib.suppress(KeyboardInterrupt), env:
            raise KeyboardInterrupt
    del env
    gc.collect()
    with TrajectoryFile(tmp_path / "t.h5") as file:
        assert len(file.episodes) == 1
    assert ("cut short" in capsys.readouterr().err) == (ending != "close")
    assert names(tmp_path) == ["t.h5", "t.json"]


def stop_after_first_part(capsys, monkeypatch, *arguments):
    commit = TrajectoryWriter.commit

    def stop(writer):
        commit(writer)
        if writer.count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrajectoryWriter, "commit", stop)
        assert "The same command carries on" in refusal(capsys, *arguments)


def test_demos_and_a_replay_that_were_stopped_end_as_unbroken_ones(tmp_path, capsys, monkeypatch):
    """With this time limit about half the seeds fail."""
    flags = ["--num_envs=3", "--noise=0.1", "--env_kwargs", "max_episode_steps=32"]
    whole, broken, again = (tmp_path / f"{name}.h5" for name in ("whole", "broken", "again"))
    record = ["demos", "PickCube-v1", "--count=4", *flags]
    said = command(capsys, *record, f"--output={whole}")
    stop_after_first_part(capsys, monkeypatch, *record, f"--output={broken}")
    assert "is unfinished" in refusal(capsys, "replay", broken)
    assert "--seed 0, not 1" in refusal(capsys, *record, f"--output={broken}", "--seed=1")
    assert command(capsys, *record, f"--output={broken}") == said.replace(str(whole), str(broken))
    assert load(broken)[1] == load(whole)[1]

    replay = ["replay", whole, f"--output={again}", "--num_envs=3"]
    stop_after_first_part(capsys, monkeypatch, *replay)
    assert "--by 'actions', not 'states'" in refusal(capsys, *replay, "--by=states")
    assert "Replayed 1 episodes" in command(capsys, *replay)
    for path in (broken, again):
        assert_identical(episodes_of(path), episodes_of(whole))
    assert len(names(tmp_path)) == 6


def test_nothing_of_anyone_elses_is_overwritten(header, tmp_path, capsys):
    with contextlib.suppress(KeyboardInterrupt), TrajectoryWriter(tmp_path / "t.h5", header) as writer:
        writer.add({"actions": NOISE[0]}, {"elapsed_steps": 300})
        writer.commit()
        assert "is recording" in refusal(capsys, "join", tmp_path / "t.h5")
        raise KeyboardInterrupt
    (tmp_path / "t.h5").write_text("mine")
    assert "already exists" in refusal(capsys, "join", tmp_path / "t.h5")
    (tmp_path / "u.unfinished").mkdir()
    (tmp_path / "u.unfinished/notes").write_text("mine")
    with pytest.raises(SystemExit):
        demos(capsys, tmp_path / "u.h5", "PushCube-v1", 1)
    assert [(tmp_path / name).read_text() for name in ("t.h5", "u.unfinished/notes")] == ["mine"] * 2
    assert len(list(tmp_path.glob("t.unfinished/*.h5"))) == 1


def test_an_unfinished_version_1_recording_is_joined(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/data/stopped_v1.unfinished", tmp_path / "t.unfinished")
    command(capsys, "join", folder)
    assert "Replayed 1 episodes" in command(capsys, "replay", tmp_path / "t.h5", "--by=states")
