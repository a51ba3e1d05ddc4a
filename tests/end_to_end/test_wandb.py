"""W&B stays offline here. The only server that it is ever pointed at is a socket of the test's own."""

import json
import os
import socket

import pytest

from helpers import SCRIPTS, TINY, read_metrics, run_python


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
            for words in (["history", "--keys=eval/*,losses/*,train/*,charts/*,time/*"], ["summary"])
        )
    expected = {(row["step"], tag): value for row in read_metrics(folder) for tag, value in row.items() if "/" in tag}
    logged = {(row["_step"], tag): value for row in history["rows"] for tag, value in row.items() if "/" in tag}
    assert {key: logged[key] for key in expected} == pytest.approx(expected)
    assert (summary["config"]["gamma"], summary["config"]["sim_backend"]) == (0.625, "mujoco_cpu")
    videos = {int(path.name.split("_")[1]): path.read_bytes() for path in run.glob("files/media/videos/eval/*.mp4")}
    assert videos == {16 * number: (folder / f"videos/{number}.mp4").read_bytes() for number in range(3)}
