"""A run that is stopped, in any way, and carried on."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT, SCRIPTS, TINY, assert_identical, decode, read_metrics, run_ppo
from manibench.baselines import Collector, configure, load_policy, ppo, train
from manibench.baselines.policies.checkpoints import numbered_checkpoints, read_checkpoint
from manibench.envs import SimulationError
from manibench.envs.utils.user_modules import imported_modules

FLAGS = [
    *TINY, "--total_timesteps=192", "--eval_freq=3", "--render_mode=sensors", "--noise_correlation=0.6",
    "--env_kwargs", "max_episode_steps=7",
]  # fmt: skip
ITERATIONS = 12


def without_times(folder):
    timed = ("wall_time", "time/", "charts/SPS")
    return [{tag: value for tag, value in row.items() if not tag.startswith(timed)} for row in read_metrics(folder)]


def assert_same_run(folder, expected):
    assert without_times(folder) == without_times(expected)
    for name in ("final_ckpt.pt", "best_ckpt.pt"):
        assert_identical(*(read_checkpoint(each / name).weights for each in (folder, expected)))
    assert_identical(*(read_checkpoint(numbered_checkpoints(each)[-1]).training for each in (folder, expected)))
    videos = [
        sorted((path.name, len(decode(path)[0])) for path in each.glob("videos/*")) for each in (folder, expected)
    ]
    assert videos[0] == videos[1]
    times = [row["wall_time"] for row in read_metrics(folder)]
    assert times == sorted(times)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def adam_steps(path):
    return read_checkpoint(path).training["ranks"][0]["kept"]["optimizer"]["actor_logstd"]["step"]


def resume(folder, *flags):
    ppo.main([f"--resume={folder}", *flags])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run_ppo("state", tmp_path_factory.mktemp("whole"), *FLAGS, "--no_cuda")


@pytest.fixture
def during_rollout(monkeypatch):
    """Call a function in the middle of the n-th rollout from now."""

    def arrange(number, function):
        calls, store = [], Collector._store

        def spy(self, inputs, t, num_steps):
            calls.extend([t] * (t == 2))
            if t == 2 and len(calls) == number:
                function()
            store(self, inputs, t, num_steps)

        monkeypatch.setattr(Collector, "_store", spy)

    return arrange


@pytest.mark.parametrize(("number", "rollout"), [(signal.SIGINT, 1), (signal.SIGTERM, 6), (signal.SIGUSR1, 7)])
def test_a_signal_saves_and_the_run_ends_as_if_it_had_not_come(
    whole, tmp_path, during_rollout, number, rollout, capsys
):
    during_rollout(rollout, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stopped:
        run_ppo("state", tmp_path, *FLAGS, name="mön run")
    assert stopped.value.code == 128 + number
    assert f"--resume '{tmp_path / 'mön run'}'" in capsys.readouterr().err
    assert numbered_checkpoints(tmp_path / "mön run")[-1].name == f"ckpt_{rollout + 1}.pt"  # It finished the iteration.
    moved = (tmp_path / "mön run").rename(tmp_path / "moved")
    resume(moved)
    assert_same_run(moved, whole)
    board = EventAccumulator(str(moved)).Reload()
    assert [event.step for event in board.Scalars("losses/value_loss")] == list(range(16, 193, 16))


@pytest.mark.parametrize(
    "flags",
    [
        ["--env_id=PegInsertionSide-v1", "--control_mode=pd_ee_target_delta_pose", "--randomize", "--image_size=16"],
        ["--env_id=RollBall-v1", "--preset=maniskill", "--image_size=36"],
    ],
    ids=["geometry and controller", "maniskill"],
)
@pytest.mark.slow
def test_an_rgb_run_resumes_exactly_from_either_script(tmp_path, during_rollout, flags):
    flags = [*FLAGS, "--total_timesteps=96", "--no_capture_video", *flags]
    expected = run_ppo("rgb", tmp_path, *flags, name="whole")
    during_rollout(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        run_ppo("rgb", tmp_path, *flags)
    resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", expected)


@pytest.mark.slow
def test_the_same_command_finishes_a_run_that_was_killed_and_nobody_else_can_write_it(whole, tmp_path, capsys):
    flags = [*FLAGS, f"--run_dir={tmp_path}", "--resume=auto"]
    with subprocess.Popen([sys.executable, SCRIPTS["state"], *flags], stdout=subprocess.DEVNULL) as process:
        while not any(tmp_path.glob("*/videos/1.mp4")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(SystemExit):
            ppo.main(flags)
        process.kill()
    assert "Another process is writing" in capsys.readouterr().err
    (folder,) = tmp_path.iterdir()
    ppo.main(flags)
    assert_same_run(folder, whole)
    before = (folder / "metrics.jsonl").read_bytes()
    ppo.main(flags)
    assert (folder / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("failing", [1, 4, 10, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 9, 11, 15))])
def test_a_run_that_dies_at_any_write_resumes(whole, tmp_path, monkeypatch, failing, capsys):
    """The disk fills at the n-th file, and leaves half a row of metrics."""
    calls, fsync = [], os.fsync

    def full(descriptor):
        calls.append(descriptor)
        if len(calls) >= failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(SystemExit):
            run_ppo("state", tmp_path, *FLAGS, "--resume=auto")
    assert "No space left" in capsys.readouterr().err
    if (metrics := tmp_path / "run/metrics.jsonl").exists():
        metrics.write_bytes(metrics.read_bytes() + b'{"step": 16, "wall')
    assert_same_run(run_ppo("state", tmp_path, *FLAGS, "--resume=auto"), whole)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, capsys):
    folder = shutil.copytree(whole, tmp_path / "run")
    last, previous = numbered_checkpoints(folder)[:-3:-1]
    last.write_bytes(last.read_bytes()[:1000])
    flipped = bytearray(previous.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    previous.write_bytes(flipped)
    resume(folder)
    assert "Resuming from ckpt_7.pt" in capsys.readouterr().err
    assert_same_run(folder, whole)


def test_a_finished_run_is_extended(tmp_path):
    flags = [*FLAGS, "--no_anneal_lr", "--noise_correlation=0", "--no_capture_video"]
    short = run_ppo("state", tmp_path, *flags, "--total_timesteps=96", name="short")
    resume(short, "--total_timesteps=192")
    assert_same_run(short, run_ppo("state", tmp_path, *flags))
    assert json.loads((short / "config.json").read_text())["config"]["total_timesteps"] == 192


def test_training_longer_keeps_the_finished_policy_and_its_score(tmp_path):
    folder = run_ppo("state", tmp_path, *FLAGS, "--total_timesteps=32", "--no_capture_video", "--protocol_episodes=2")
    policy, score = (folder / "final_ckpt.pt").read_bytes(), json.loads((folder / "protocol.json").read_text())
    resume(folder, "--total_timesteps=48")
    kept = folder / "finished_at_32"
    assert (kept / "final_ckpt.pt").read_bytes() == policy
    assert json.loads((kept / "protocol.json").read_text()) == score | {"checkpoint": str(kept / "final_ckpt.pt")}
    assert json.loads((folder / "protocol.json").read_text())["step"] == 48


def test_resuming_runs_no_code_that_only_the_folder_names(tmp_path, capsys):
    module, mark = tmp_path / "mine.py", tmp_path / "imported"
    module.write_text(f"open({str(mark)!r}, 'w').close()")
    folder = run_ppo("state", tmp_path, "--no_capture_video", "--num_eval_steps=1", f"--import_module={module}")
    mark.unlink()
    imported_modules.clear()
    with pytest.raises(SystemExit, match="2"):
        resume(folder, "--total_timesteps=48")
    assert "give that flag again" in capsys.readouterr().err
    assert not mark.exists()
    resume(folder, "--total_timesteps=48", f"--import_module={module}")
    assert read_metrics(folder)[-1]["step"] == 48


def test_a_second_ctrl_c_stops_at_once_and_the_run_resumes_from_its_last_checkpoint(whole, tmp_path, during_rollout):
    during_rollout(5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(SystemExit, match="130"):
        run_ppo("state", tmp_path, *FLAGS)
    assert numbered_checkpoints(tmp_path / "run")[-1].name == "ckpt_4.pt"
    resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", whole)


def test_checkpoints_go_by_the_clock_and_the_best_and_last_few_stay(tmp_path):
    folder = run_ppo(
        "state", tmp_path, *FLAGS, "--checkpoint_minutes=1e-9", "--keep_checkpoints=3", "--no_capture_video"
    )
    assert {path.stem for path in folder.glob("*.pt")} == {"ckpt_11", "ckpt_12", "ckpt_13", "best_ckpt", "final_ckpt"}
    best = max((row for row in read_metrics(folder) if "eval/return" in row), key=lambda row: row["eval/return"])
    assert read_checkpoint(folder / "best_ckpt.pt").step == best["step"]


def test_an_interrupted_evaluation_leaves_a_playable_video_and_no_process(tmp_path, monkeypatch):
    calls, children = [], set(psutil.Process().children())

    def interrupt(self, observation):
        calls.append(1)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return torch.zeros(2, 8)

    monkeypatch.setattr("manibench.baselines.Policy.forward", interrupt)
    with pytest.raises(SystemExit):
        run_ppo("state", tmp_path, *FLAGS)
    assert len(decode(tmp_path / "run/videos/0.mp4")[0]) == 4
    assert set(psutil.Process().children()) <= children
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_wandb_keeps_its_run(tmp_path):
    folder = run_ppo("state", tmp_path, "--track", "--no_capture_video", "--num_eval_steps=1")
    resume(folder, "--total_timesteps=64")
    ids = [path.stem.removeprefix("run-") for path in folder.glob("wandb/offline-run-*/*.wandb")]
    assert set(ids) == {json.loads((folder / "config.json").read_text())["run_id"]}


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (None, ["--gamma=0.5"], "began with --gamma 0.85"),
        (None, ["--total_timesteps=32"], "is at 192"),
        (None, ["--evaluate"], "cannot go with --evaluate"),
        (ROOT / "tests/data/run_v1", [], "no ckpt_N.pt to resume from"),
        (ROOT / "docs", [], "has no config.json"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(whole, tmp_path, capsys, source, flags, message):
    folder = shutil.copytree(source or whole, tmp_path / "run")
    before = contents(folder)
    with pytest.raises(SystemExit):
        resume(folder, *flags)
    assert message in capsys.readouterr().err
    assert contents(folder) == before


def test_a_stored_run_of_checkpoint_version_2_resumes(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/data/run_v2", tmp_path / "run")
    steps = adam_steps(folder / "ckpt_3.pt")
    resume(folder, "--total_timesteps=48")
    assert [row["step"] for row in read_metrics(folder) if "losses/entropy" in row] == [16, 32, 48]
    assert adam_steps(folder / "ckpt_4.pt") > steps
    printed = capsys.readouterr()
    assert "preset has changed since this run began" in printed.out
    assert "has changed from version" in printed.err
    assert json.loads((folder / "config.json").read_text())["began_on_task_version"] < 3


@pytest.mark.parametrize("name", ["run_v3", "run_v4"])
def test_a_stored_run_from_pixels_acts_as_it_did_and_resumes(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "run")
    image = (torch.arange(768) * 37 % 256).to(torch.uint8).view(1, 16, 16, 3)
    action = load_policy(folder / "ckpt_3.pt")({"state": torch.linspace(-1, 1, 25)[None], "rgb": image})
    assert action[0].tolist() == pytest.approx(json.loads((folder / "actions.json").read_text()), abs=1e-5)
    resume(folder, "--total_timesteps=48")
    assert [row["step"] for row in read_metrics(folder) if "losses/entropy" in row] == [16, 32, 48]
    assert json.loads((folder / "protocol.json").read_text())["step"] == 48


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    calls = []

    def extra_loss(agent, batch, prediction):
        calls.append(1)
        return prediction.mean.mean() * (torch.nan if len(calls) > 3 * 8 + 7 else 0.0)

    flags = {"num_envs": 4, "num_steps": 4, "num_minibatches": 2, "num_eval_envs": 1, "num_eval_steps": 1}
    flags |= {"update_epochs": 4}
    config = configure(**flags, eval_freq=1, target_kl=None, capture_video=False, run_dir=str(tmp_path), exp_name="run")
    with pytest.raises(SimulationError, match=r"iteration 4, as .*losses/extra"):
        train(config, extra_loss=extra_loss)
    assert numbered_checkpoints(tmp_path / "run")[-1].name == "ckpt_4.pt"
    assert all(weight.isfinite().all() for weight in load_policy(tmp_path / "run/ckpt_4.pt").state_dict().values())
