"""W&B stays offline here. The only server that it is ever pointed at is a socket of the test's own."""

import json
import os
import socket

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import own_method
from helpers import ROOT, SCRIPTS, TINY, read_metrics, run_ppo, run_python
from manibench.baselines import configure, parse_args
from manibench.baselines.runs.wandb_log import WandbLog

QUICK = ["--track", "--no_capture_video", "--num_eval_steps=1"]


def leet(*words):
    return json.loads(run_python("-m", "wandb", "leet", *words).stdout)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WANDB_MODE": "offline"}, None),
        pytest.param({}, "you are not logged in", marks=pytest.mark.slow),
        pytest.param({"WANDB_API_KEY": "0" * 40}, "could not start online", marks=pytest.mark.slow),
    ],
    ids=["offline", "not logged in", "no network"],
)
def test_an_offline_run_holds_the_config_the_metrics_and_the_videos(tmp_path, variables, message):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "WANDB_ERROR_REPORTING": "false"}
        environment = clean | folders | server | {"NETRC": str(tmp_path / "netrc")} | variables
        flags = ["--track", "--exp_name=run", "--eval_freq=1", "--render_mode=sensors", "--gamma=0.625"]
        process = run_python(SCRIPTS["state"], *TINY, *flags, cwd=tmp_path, env=environment, timeout=180)
        assert process.returncode == 0, process.stderr
        assert ("logging offline" not in process.stderr) if message is None else (message in process.stderr)
        assert "Traceback" not in process.stderr
        folder = tmp_path / "runs/run"
        (run,) = folder.glob("wandb/offline-run-*")
        history, summary = (
            json.loads(run_python("-m", "wandb", "leet", *words, run, env=environment).stdout)
            for words in (["history", "--keys=global_step,eval/*,losses/*,train/*,charts/*,time/*"], ["summary"])
        )
    expected = {(row["step"], tag): value for row in read_metrics(folder) for tag, value in row.items() if "/" in tag}
    logged = {(row["global_step"], tag): value for row in history["rows"] for tag, value in row.items() if "/" in tag}
    assert {key: logged[key] for key in expected} == pytest.approx(expected)
    assert (summary["config"]["gamma"], summary["config"]["sim_backend"]) == (0.625, "mujoco_cpu")
    videos = {int(path.name.split("_")[1]): path.read_bytes() for path in run.glob("files/media/videos/eval/*.mp4")}
    assert videos == {2 * number: (folder / f"videos/{number}.mp4").read_bytes() for number in range(3)}


def test_the_callers_run_is_used_and_left_open_and_keeps_the_steps_that_a_resumed_run_repeats(tmp_path, monkeypatch):
    artifacts, log_artifact = [], wandb.Run.log_artifact
    monkeypatch.setattr(wandb.Run, "log_artifact", lambda *a, **k: artifacts.append(log_artifact(*a, **k)))
    with wandb.init(dir=tmp_path, config={"mine": 1}, settings=wandb.Settings(console="off")) as run:
        folder = run_ppo("state", tmp_path, *QUICK, "--eval_freq=1", "--gamma=0.625", "--protocol_episodes=1")
        (folder / "ckpt_3.pt").unlink()  # As if it had crashed before that.
        run_ppo("state", tmp_path, f"--resume={folder}", tiny=False)
        assert wandb.run is run
        assert (run.config["mine"], run.config["gamma"], run.summary["protocol/success_once"]) == (1, 0.625, 0)
        run.log({"losses/mine": 5})
        assert [(each.type, list(each.manifest.entries)) for each in artifacts] == [("model", ["final_ckpt.pt"])] * 2
    assert not (folder / "wandb").exists()
    (logged,) = tmp_path.glob("wandb/offline-run-*")
    rows = leet("history", "--keys=global_step,losses/*", logged)["rows"]
    assert [row["global_step"] for row in rows if "losses/entropy" in row] == [16, 32, 32]
    assert rows[-1]["losses/mine"] == 5


def test_a_run_that_is_resumed_offline_is_marked_so_for_the_upload(tmp_path):
    with WandbLog(configure(), tmp_path, {"config": {"resume": "runs/first"}, "run_id": "first"}):
        assert (wandb.run.offline, wandb.run.id, wandb.run.settings.resume) == (True, "first", "allow")


def test_the_sweep_files_parameters_are_taken_as_wandb_agent_writes_them():
    sweep = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    chosen = {
        name: each.get("value") or each.get("values", [each.get("min")])[-1]
        for name, each in sweep["parameters"].items()
    }
    words = create_sweep_command_args({"args": {name: {"value": value} for name, value in chosen.items()}})["args"]
    assert {"--track=True", "--anneal_lr=False"} <= set(words)
    config = parse_args("state", words, method=own_method.Stacked)
    assert str(ROOT / sweep["program"]) == own_method.__file__
    assert chosen.items() <= (vars(config) | config.own_flags).items()
