"""Whole runs, through the scripts' `main` and through new processes."""

import dataclasses
import json
import math
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import ROOT, SCRIPTS, TINY, assert_identical, decode, read_metrics, run_ppo, run_python
from manibench import cli
from manibench.baselines import Agent, GradientStep, Run, configure, evaluate, load_policy, parse_args, train
from manibench.baselines.evaluation.during_training import FIRST_EVALUATION_ENV
from manibench.baselines.networks.tuned import TunedStateAgent
from manibench.cli.bench.learning import success_with_swapped_images
from manibench.envs import UsageError
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS

REPORTED_COMMAND = [
    "--seed=2024",
    "--env_id=PushCube-v1",
    "--exp-name=rgb-pushcube",
    "--num_envs=1024",
    "--update_epochs=8",
    "--num_minibatches=32",
    "--total_timesteps=5_000_000",
    "--eval_freq=8",
    "--no_partial_reset",
    "--reconfiguration_freq=1",
    "--reward_scale=1",
]


def weights(folder):
    return load_policy(folder / "final_ckpt.pt").state_dict()


def without_times(folder):
    return [{k: v for k, v in row.items() if "time" not in k and k != "charts/SPS"} for row in read_metrics(folder)]


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
@pytest.mark.parametrize("render_mode", ["rgb_array", "sensors", "all"])
@pytest.mark.parametrize(
    ("num_envs", "grid"),
    [pytest.param(1, (1, 1), marks=pytest.mark.slow), (3, (1, 3)), pytest.param(8, (2, 4), marks=pytest.mark.slow)],
)
def test_the_evaluation_video_shows_what_the_policy_did(make_env, tmp_path, obs_mode, render_mode, num_envs, grid):
    view = "human_render_camera_configs"
    folder = run_ppo(
        obs_mode,
        tmp_path,
        *f"--render_mode={render_mode} --num_eval_envs={num_envs} --num_video_envs=8 --eval_freq=9".split(),
        *["--learning_rate=0.05", "--target_kl=None"],  # So that the arm moves.
        *f"--env_kwargs max_episode_steps=6 {view}.width=160 {view}.height=144".split(),
    )
    assert sorted(path.name for path in (folder / "videos").iterdir()) == ["0.mp4", "1.mp4"]
    policy = load_policy(folder / "final_ckpt.pt")
    env = make_env(**policy.env_kwargs, num_envs=num_envs, render_mode=render_mode)
    observation, _ = env.reset(seed=1 + FIRST_EVALUATION_ENV * 2**32)
    expected = [env.render()]
    for _ in range(6):
        observation, *_ = env.step(policy(observation))
        expected.append(env.render())

    frames, _ = decode(folder / "videos/1.mp4")
    height, width = expected[0].shape[1:3]
    if render_mode == "all":  # The sensors' one image is enlarged to the view's height, or their two to half of it.
        expected, width = [each[:, :, :160] for each in expected], 160 + {"rgb": 144, "state": 72}[obs_mode]
    assert frames.shape == (7, grid[0] * height, grid[1] * width, 3)
    tiles = frames.reshape(7, grid[0], height, grid[1], width, 3).swapaxes(2, 3).reshape(7, -1, height, width, 3)
    # Between the captions, and in brightness, which H.264 keeps at full resolution.
    got, wanted = (each[:, :, 18:-18, :160] @ [0.299, 0.587, 0.114] for each in (tiles, np.stack(expected)))
    assert abs(got[-1] - got[0]).mean() > 1
    by_time = ((got[:, None] - wanted) ** 2).mean(axis=(2, 3, 4))
    by_env = ((got[:, :, None] - wanted[:, None]) ** 2).mean(axis=(0, 3, 4))
    assert by_time.argmin(axis=1).tolist() == list(range(7))
    assert by_env.argmin(axis=1).tolist() == list(range(num_envs))
    assert math.sqrt(by_time.diagonal().max()) < 6


def test_eval_freq_1_evaluates_every_policy_and_logs_agree(tmp_path):
    flags = ["--eval_freq", "1", "--render_mode=sensors", "--num_eval_steps=3", "--save_train_video_freq=2"]
    folder = run_ppo("state", tmp_path, *flags, "--total_timesteps=48")
    assert sorted(path.name for path in folder.glob("*.pt")) == [
        "best_ckpt.pt",
        *(f"ckpt_{n}.pt" for n in (1, 2, 3, 4)),
        "final_ckpt.pt",
    ]
    assert [len(decode(path)[0]) for path in (folder / "videos").iterdir()] == [4] * 4
    assert [len(decode(path)[0]) for path in (folder / "train_videos").iterdir()] == [5] * 2
    rows = read_metrics(folder)
    evaluations = [(row["step"], row["eval/episode_len"]) for row in rows if "eval/success_once" in row]
    assert evaluations == [(0, 3), (16, 3), (32, 3), (48, 3)]
    assert [row["wall_time"] for row in rows] == sorted(row["wall_time"] for row in rows)
    board = EventAccumulator(str(folder)).Reload()
    for tag in ("eval/return", "losses/value_loss", "charts/SPS", "train/reward_reach", "time/update_time"):
        logged = [(row["step"], pytest.approx(row[tag], rel=1e-5)) for row in rows if tag in row]
        assert len(logged) >= 3
        assert [(event.step, event.value) for event in board.Scalars(tag)] == logged


def test_the_reported_command_resolves_as_in_maniskill():
    config = parse_args("rgb", [*REPORTED_COMMAND, "--preset", "maniskill"])
    assert (config.num_iterations, config.batch_size, config.minibatch_size) == (97, 51_200, 1_600)
    assert (config.exp_name, config.partial_reset, config.target_kl, config.image_size) == (
        "rgb-pushcube",
        False,
        0.2,
        None,
    )
    assert parse_args("state", ["--preset=maniskill"]).target_kl == 0.1


@pytest.mark.parametrize("preset", ["tuned", pytest.param("maniskill", marks=pytest.mark.slow)])
def test_the_reported_command_runs_without_a_warning(tmp_path, preset):
    smaller = ["--num_envs=8", "--num_steps=4", "--total_timesteps=64", "--num_eval_envs=2", "--protocol_episodes=2"]
    process = run_python("-W", "error", SCRIPTS["rgb"], *REPORTED_COMMAND, *smaller, f"--preset={preset}", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert all("steps/s" in line or "s/ steps" in line for line in process.stderr.splitlines() if line.strip())
    assert "2 iterations, batch 32, minibatch 1" in process.stdout
    assert "NOT from pixels alone" not in process.stdout
    folder = tmp_path / "runs/rgb-pushcube"
    assert decode(max(folder.glob("videos/*")))[0].shape == (51, 512, 2048, 3)
    assert read_metrics(folder)[-1]["eval/episode_len"] == 50
    assert json.loads((folder / "config.json").read_text())["sim_backend"] == "mujoco_cpu"


def test_a_run_that_reads_simulator_state_says_so_wherever_it_is_shown(tmp_path, capsys):
    folder = run_ppo("rgb", tmp_path, "--privileged", "--no_capture_video", "--env_kwargs=max_episode_steps=2")
    assert "NOT from pixels alone" in capsys.readouterr().out
    cli.main(["report", str(folder), f"--output={tmp_path / 'report'}"])
    assert "rgb with simulator state in training" in capsys.readouterr().out
    cli.main(["evaluate", str(folder / "final_ckpt.pt"), "--episodes=2"])
    assert "the simulator's state was used to train it" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [{"obs_mode": "state"}, {"obs_mode": "rgb"}, {"preset": "maniskill"}], ids=str)
def test_the_critics_own_thread_changes_no_bit(tmp_path, monkeypatch, flags):
    """The KL limit is low enough to end some updates early."""
    calls, side_by_side = [], GradientStep._gradients_on_two_threads
    monkeypatch.setattr(GradientStep, "_gradients_on_two_threads", lambda *args: calls.append(1) or side_by_side(*args))
    sizes = {"num_envs": 8, "num_steps": 4, "num_minibatches": 2, "total_timesteps": 128, "num_eval_steps": 1}
    others = {"target_kl": 0.02, "capture_video": False, "num_eval_envs": 1, "run_dir": str(tmp_path)}
    config = configure(**flags, **sizes, **others, num_threads=2, torch_threads=1, protocol_episodes=0)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "critic_thread", None)
        plain = train(config)
    assert not calls
    threaded = train(config)
    assert 4 < len(calls) < 4 * 8
    assert_identical(threaded.policy.state_dict(), plain.policy.state_dict())
    assert without_times(threaded.folder) == without_times(plain.folder)


def test_flags_win_over_the_preset_in_every_spelling():
    config = parse_args(
        "rgb", shlex.split("--no-privileged --num-envs 32 --image_size=None --gamma=0.5 --no-partial_reset")
    )
    assert (config.privileged, config.partial_reset) == (False, False)
    assert (config.num_envs, config.image_size, config.gamma) == (32, None, 0.5)
    assert config.num_eval_envs >= 64
    expected = {"robot_init_qpos_noise": 0.1, "reward_mode": "dense", "sensor_configs": {"fov": 1}}
    for words in ([json.dumps(expected)], ["robot_init_qpos_noise=0.1", "reward_mode=dense", "sensor_configs.fov=1"]):
        assert parse_args("state", ["--env_kwargs", *words, "--seed", "3"]).env_kwargs == expected


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_a_seed_decides_the_run_and_recording_does_not(tmp_path, obs_mode):
    flags = ["--env_kwargs", "max_episode_steps=5", "--render_mode=sensors"]
    plain = run_ppo(obs_mode, tmp_path, *flags, "--no_capture_video", name="plain")
    recorded = run_ppo(obs_mode, tmp_path, *flags, "--save_train_video_freq=1", name="recorded")
    other = run_ppo(obs_mode, tmp_path, *flags, "--no_capture_video", "--seed=2", name="other")
    assert_identical(weights(plain), weights(recorded))
    assert without_times(plain) == without_times(recorded) != without_times(other)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The tuned state preset, at its full length: each processor rounds differently, and a short run may not learn."""
    flags = ["--num_eval_envs=128", "--no_capture_video", "--no_cuda", "--seed=5", "--eval_untrained"]
    return run_ppo("state", tmp_path_factory.mktemp("trained"), *flags, tiny=False)


@pytest.mark.slow
def test_state_ppo_learns(trained_run):
    first, *_, last = (row["eval/success_once"] for row in read_metrics(trained_run) if "eval/success_once" in row)
    assert first < 0.1
    assert last > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--randomize"], marks=pytest.mark.long)], ids=["plain", "randomised"]
)
def test_rgb_ppo_learns_from_its_images_alone(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(TaskEnv, "get_state_obs", None)
    readme = ["--env_id=PushCube-v1", "--num_envs=1024", "--seed=5", "--no_capture_video", "--stop_at_success=0.92"]
    readme += ["--protocol_episodes=0"]
    policy = load_policy(run_ppo("rgb", tmp_path, *readme, *flags, tiny=False) / "final_ckpt.pt")
    assert evaluate(policy).success_once > 0.8
    assert success_with_swapped_images(policy) < 0.5


@pytest.mark.slow
def test_evaluate_repeats_the_final_evaluation_and_overwrites_nothing(trained_run, tmp_path, capsys):
    checkpoint = shutil.copy(trained_run / "final_ckpt.pt", tmp_path)
    for _ in range(2):
        cli.main(
            [
                "ppo",
                "--evaluate",
                f"--checkpoint={checkpoint}",
                "--seed=5",
                "--num_eval_envs=128",
                "--render_mode=sensors",
            ]
        )
    final = read_metrics(trained_run)[-1]
    assert capsys.readouterr().out.count(f"return={final['eval/return']:.3f} over 128 episodes") == 2
    assert sorted(path.name for path in tmp_path.rglob("*.*") if path.suffix != ".json") == [
        "0.mp4", "1.mp4", "final_ckpt.pt", "trajectory.h5", "trajectory_1.h5",
    ]  # fmt: skip


def test_a_researchers_network_and_loss(tmp_path):
    class Linear(Agent):
        def __init__(self, spec):
            super().__init__(spec)
            self.layer, self.pulled = torch.nn.Linear(spec.state_size, 9), torch.nn.Parameter(torch.ones(()))

        def action_mean(self, inputs):
            return self.layer(inputs["state"])[:, :8]

        def value(self, inputs):
            return self.layer(inputs["state"])[:, 8]

    config = configure(
        num_envs=4, num_steps=4, total_timesteps=32, num_eval_envs=1, capture_video=False, run_dir=str(tmp_path)
    )
    result = train(
        dataclasses.replace(config, protocol_episodes=2),
        make_agent=Linear,
        extra_loss=lambda agent, batch, prediction: agent.pulled.square(),
    )
    assert load_policy(result.folder / "final_ckpt.pt", make_agent=Linear).agent.pulled < 1
    assert any("losses/extra" in row for row in read_metrics(result.folder))
    with pytest.raises(UsageError, match=r"holds a Linear.*make_agent"):
        load_policy(result.folder / "final_ckpt.pt")


@pytest.mark.slow
def test_the_wheel_installs_only_manibench_and_trains_outside_the_checkout(tmp_path):
    for name in ("envs", "data", "wrappers", "baselines", "cli"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    site = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", f"--target={site}"]
    install = run_python("-m", "pip", "install", *options, tmp_path / "source")
    assert install.returncode == 0, install.stderr
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"manibench", "bin"}
    # With -S the editable install's import hook never starts, so only the wheel can provide the package.
    path = f"{site}:{Path(torch.__file__).parent.parent}"
    command = ["-S", site / "bin/manibench", "ppo-rgb", *TINY, "--render_mode=sensors", "--exp_name=x"]
    process = run_python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "runs/x/final_ckpt.pt").exists()


def test_ci_runs_the_readmes_commands():
    train_command, test_command = [
        line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("./run")
    ][:2]
    ci = (ROOT / ".ci/run").read_text().splitlines()
    assert train_command == "./run python baselines/ppo_rgb.py --env_id PushCube-v1 --num_envs 1024"
    assert any(f"{train_command} --total_timesteps" in line for line in ci)
    assert test_command in ci


def test_bench_reports_ratios_from_one_run(tmp_path):
    cli.main(["bench", "--num_envs=4", "--steps=3", "--no_maniskill", f"--json={tmp_path / 'bench.json'}"])
    rows = {row["what"]: row for row in json.loads((tmp_path / "bench.json").read_text())["stepping"]}
    assert rows.keys() >= {"bare physics", "state", "state, one thread", "rgb 128x128"}
    for row in (rows["state"], rows["rgb 128x128"]):
        assert row["ratio"] == pytest.approx(row["steps_per_second"] / rows[row["baseline"]]["steps_per_second"])


@pytest.mark.parametrize(("flags", "lengths"), [([], [1, 1, 1, 1]), (["--partial_reset_until=32"], [1, 1, 4, 4])])
def test_training_episodes_go_on_past_success_when_told_to(tmp_path, monkeypatch, flags, lengths):
    monkeypatch.setattr(TASKS["PushCube-v1"], "evaluate", lambda _, world: {"success": world.actor("cube").p[:, 2] < 9})
    short = ["--total_timesteps=64", "--env_kwargs=max_episode_steps=4", "--no_capture_video", "--no_eval_untrained"]
    rows = read_metrics(folder := run_ppo("state", tmp_path, *short, "--eval_freq=9", *flags))
    assert [row["train/episode_len"] for row in rows if "train/episode_len" in row] == lengths
    assert [row["step"] for row in rows if "eval/return" in row] == [64]
    assert (folder / "ckpt_1.pt").exists()


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_every_task_has_a_valid_preset_and_flags_win(obs_mode):
    for env_id in TASKS:
        config = configure(env_id=env_id, obs_mode=obs_mode, partial_reset=True, gamma=0.5)
        assert (config.partial_reset, config.partial_reset_until, config.gamma) == (True, None, 0.5)


def test_exploration_stays_above_its_floor(tmp_path):
    def quieten(agent, *_):
        return 1e3 * agent.actor_logstd[0, :4].sum() - 1e3 * agent.actor_logstd[0, 4:].sum()

    def final_logstd(*flags):
        flags = [*TINY, "--total_timesteps=64", "--no_capture_video", f"--run_dir={tmp_path}", *flags]
        result = train(parse_args("state", flags), extra_loss=quieten)
        return load_policy(result.folder / "final_ckpt.pt").agent.actor_logstd[0]

    start = -0.5
    assert final_logstd("--exp_name=free")[:4].max() < start
    held = final_logstd("--exp_name=held", f"--min_logstd={start}")
    assert held[:4].tolist() == [start] * 4
    assert held[4:].min() > start


def test_the_action_loss_moves_to_its_final_weight(tmp_path):
    class Leaning(TunedStateAgent):
        def action_mean(self, inputs):
            return 0.5 + 0 * super().action_mean(inputs)

    flags = [*TINY, "--total_timesteps=64", "--no_capture_video", f"--run_dir={tmp_path}"]
    config = parse_args("state", [*flags, "--action_coef=0", "--final_action_coef=0.4"])
    rows = read_metrics(train(config, make_agent=Leaning).folder)
    # Eight actions of 0.5 have a squared length of 2.
    assert [row["losses/action"] for row in rows if "losses/action" in row] == pytest.approx([0, 0.2, 0.4, 0.6])
    for flags in ({"action_coef": 0.0}, {"control_mode": "pd_joint_pos"}):
        config = configure(env_id="PickCube-v1", **flags)
        assert (config.action_coef, config.final_action_coef) == (0, None)
