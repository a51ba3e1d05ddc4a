"""What a newcomer sees, and what a cluster does to a command."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

from helpers import PICK_CUBE, ROOT, TINY, decode, read_metrics, run_ppo, run_python
from manibench import cli
from manibench.baselines import Config, configure, parse_args, train
from manibench.baselines.evaluation.video_grid import VideoGrid
from manibench.cli.table import format_table
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.wrappers import RecordEpisode

pytestmark = pytest.mark.slow


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    return capsys.readouterr().out


def test_help_has_examples_and_then_each_flag_once_with_the_most_used_first(capsys):
    text = help_of("ppo-rgb", capsys)
    flags = re.findall(r"^  --(\w+)", text, re.M)
    assert flags[:2] == ["env_id", "num_envs"]
    assert sorted([*flags, "obs_mode", "own_flags", "given_flags"]) == sorted(
        each.name for each in dataclasses.fields(Config)
    )
    assert text.index("Examples:") < text.index("Most used:") < text.index("Weights & Biases:")
    assert re.search(r"--image_size N .*cameras.*\[64\]", text, re.S)


@pytest.mark.parametrize("command", ["ppo", "evaluate", "demos", "view", "replay"])
def test_commands_share_their_options_names(capsys, command):
    shared = {"--env_kwargs", "--num_threads", "--device", "--import_module"} | (
        {"--randomize"} if command != "replay" else set()
    )
    assert shared <= set(re.findall(r"--\w+", help_of(command, capsys)))


def test_the_shared_options_reach_the_env(tmp_path):
    shared = [
        "--num_threads=1",
        "--device=cpu",
        "--randomize",
        "--env_kwargs",
        "max_episode_steps=60",
        "randomization.mass=0.1",
    ]
    cli.main(["demos", "manibench/PushCube-v1", "--count=1", f"--output={tmp_path / 'a.h5'}", *shared])
    cli.main(["evaluate", str(PICK_CUBE), "--episodes=1", f"--json={tmp_path / 'score.json'}", *shared])
    with TrajectoryFile(tmp_path / "a.h5") as file:
        for arguments in (file.env_kwargs, json.loads((tmp_path / "score.json").read_text())["env_kwargs"]):
            assert arguments["max_episode_steps"] == 60
            assert arguments["randomization"].items() >= {"mass": 0.1, "friction": 0.2}.items()


@pytest.mark.parametrize("words", ["ppo --env_id", "list", "demos", "view", "parity", "bench --env_id"])
def test_an_unknown_task_may_be_ones_own(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*words.split(), "Mine-v0"])
    assert "--import_module" in capsys.readouterr().err


def test_gymnasiums_prefix_goes_with_the_tasks_own_checkpoint():
    assert configure(env_id="manibench/PickCube-v1", checkpoint=PICK_CUBE).env_id == "PickCube-v1"


def test_list_gives_the_columns_of_the_observation_and_the_action(make_env, capsys):
    cli.main(["list", "PickCube-v1", "--control_mode=pd_ee_delta_pose"])
    text, env = capsys.readouterr().out, make_env("PickCube-v1")
    first, last = map(int, re.search(r"(\d+):(\d+) +\| extra/obj_pose +\| no", text).groups())
    assert torch.equal(env.get_obs()[:, first:last], env.get_state_dict()["actors"]["cube"][:, :7])
    assert re.search(r"extra/goal_pos +\| yes", text)
    assert re.search(r"0:6 .* tool's x, y, z, then Euler angles .*\n.*6:7 .*finger.*-1 to 1", text)


def test_a_run_ends_with_its_files_and_commands_that_work(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MANIBENCH_RUN", "./run")
    folder = run_ppo(
        "state", tmp_path / "a b", "--no_eval_untrained", "--env_kwargs", "max_episode_steps=4", "--protocol_episodes=2"
    )
    ending = capsys.readouterr().out.partition("Checkpoint:")[2]
    assert all(str(folder / name) in ending for name in ("final_ckpt.pt", "videos", "learning_curve.png"))
    curve = np.asarray(Image.open(folder / "learning_curve.png"))[..., :3]
    assert all((curve == colour).all(axis=2).any() for colour in ((31, 119, 180), (255, 127, 14)))  # Both lines.
    commands = [shlex.split(line)[2:] for line in ending.splitlines() if line.startswith("  ./run manibench")]
    briefly = {"evaluate": ["--episodes=1"], "view": ["--episodes=1"], "report": [f"--output={tmp_path / 'report'}"]}
    for words in commands:
        cli.main([*words, *briefly.pop(words[0])])
    assert not briefly
    assert len(decode(folder / "policy.mp4")[0]) == 5


def test_the_next_command_of_a_users_own_method_and_task_can_be_pasted_into_a_shell(tmp_path):
    flags = [f"--import_module={ROOT / 'examples/drawer/open_drawer.py'}", "--env_id=OpenDrawer-v0", *TINY]
    flags += ["--no_capture_video", "--no_eval_untrained", "--num_threads=1", "--env_kwargs=max_episode_steps=4"]
    shell = {"cwd": tmp_path, "env": os.environ | {"MANIBENCH_RUN": "", "PATH": os.defpath}}
    trained = run_python(ROOT / "examples/own_method.py", *flags, **shell)
    assert trained.returncode == 0, trained.stderr
    command = next(line for line in trained.stdout.splitlines() if " evaluate " in line)
    pasted = subprocess.run(
        f"{command} --episodes=1 --max_videos=0", shell=True, capture_output=True, text=True, **shell
    )
    assert "success_once" in pasted.stdout, pasted.stderr


def test_a_script_that_would_train_when_imported_gets_advice_in_place_of_commands(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "mine.py").write_text("from manibench.baselines import Method\nclass Mine(Method): pass\n")
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    main.__file__ = str(script)
    exec(script.read_text(), vars(main))
    flags = [*TINY, "--no_capture_video", "--no_eval_untrained", "--num_eval_steps=1", f"--run_dir={tmp_path}"]
    train(parse_args("state", flags, method=main.Mine), method=main.Mine)
    assert "put the training in mine.py under `if __name__" in capsys.readouterr().out


def test_a_video_enlarges_what_the_policy_sees_and_gives_the_training_step(make_env):
    env = make_env(obs_mode="rgb", render_mode="all", sensor_configs={"width": 64, "height": 64})
    grid = VideoGrid(env, [0])
    frame, seen = grid.render(), env.get_obs()["sensor_data"]["base_camera"]["rgb"][0]
    enlarged = seen.repeat_interleave(8, 0).repeat_interleave(8, 1)
    assert torch.equal(frame[40:, 512:], enlarged[40:])
    assert not torch.equal(frame[:40, 512:], enlarged[:40])  # Its label.
    grid.title = "after 1,024 training steps"
    assert (grid.render() != frame).any(dim=2).nonzero()[:, 0].min() > 470
    assert env.render().shape == (1, 512, 576, 3)


@pytest.mark.parametrize("evaluating", [False, True])
def test_an_evaluation_that_is_shorter_than_an_episode_gets_a_warning(tmp_path, capsys, evaluating):
    flags = ["--evaluate", f"--checkpoint={PICK_CUBE}"] if evaluating else []
    run_ppo("state", tmp_path, "--num_eval_steps=2", "--no_capture_video", *flags)
    assert "Warning: --num_eval_steps 2 is shorter than an episode of 50 steps" in capsys.readouterr().err


@pytest.mark.parametrize("damaged", ["config.json", "metrics.jsonl", "ckpt_*.pt", "no config.json"])
def test_resume_auto_starts_again_when_it_cannot_go_on_and_loses_nothing(tmp_path, capsys, damaged):
    flags = ("--resume=auto", "--no_capture_video", "--num_eval_steps=2")
    folder = run_ppo("state", tmp_path, *flags)
    steps = [row["step"] for row in read_metrics(folder)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in read_metrics(folder)[:-1]))
    for path in folder.glob(damaged):
        path.write_bytes(b"\0\0\n\0\n")
    if damaged.startswith("no "):
        (folder / "config.json").unlink()
    before = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
    run_ppo("state", tmp_path, *flags)
    assert "starts the run again" in capsys.readouterr().err
    assert [row["step"] for row in read_metrics(folder)] == steps
    assert {path.name: path.read_bytes() for path in (folder / "abandoned-1").iterdir()} == before


def test_resume_auto_starts_a_run_again_that_saves_nothing(tmp_path):
    flags = ("--resume=auto", "--no_save_model", "--no_capture_video", "--num_eval_steps=2")
    (run_ppo("state", tmp_path, *flags) / "metrics.jsonl").write_text("")
    assert read_metrics(run_ppo("state", tmp_path, *flags))[-1]["step"] == 32


def test_a_folder_for_videos_alone_is_not_a_run(tmp_path):
    (tmp_path / "run/train_videos").mkdir(parents=True)
    assert (run_ppo("state", tmp_path, "--no_capture_video") / "final_ckpt.pt").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="There, a closed pipe is another error.")
@pytest.mark.parametrize("words", ["--help", "list"])
def test_a_closed_pipe_is_silent(words):
    read, write = os.pipe()
    os.close(read)
    process = subprocess.run([sys.executable, "-m", "manibench.cli", words], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (process.returncode, process.stderr) == (141, b"")


def test_a_trajectorys_name_that_is_taken_gives_way_to_the_next(make_env, tmp_path, capsys):
    for steps in (1, 2):
        with RecordEpisode(
            make_env(), tmp_path, save_trajectory=True, trajectory_name="trajectory", save_video=False
        ) as env:
            for _ in range(steps):
                env.step(torch.zeros(8))
    assert "goes to" in capsys.readouterr().err
    for name, steps in (("trajectory", 1), ("trajectory_1", 2)):
        with TrajectoryFile(tmp_path / f"{name}.h5") as file:
            assert [episode["elapsed_steps"] for episode in file.episodes] == [steps]


@pytest.mark.parametrize(
    "text", ["a | b", "<b>x</b> &amp;", "[a](b) ![c](d)", "*a* _b_ `c` ~~d~~", "a\\|b\\", "mujoco_cpu"]
)
def test_a_tables_text_stays_text_in_markdown(text):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_table([{"a": text, "b": "end"}]))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells[2:] == [[("text", text)], [("text", "end")]]
