"""Two gloo ranks on loopback."""

import json
import os
import socket
import sys

import pytest
import torch

from helpers import ROOT, assert_identical, read_metrics, run_python

PROGRAM = ROOT / "tests/data/two_ranks.py"


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return run_python(
        "-m", "torch.distributed.run", *options, PROGRAM, *arguments, env=os.environ | loopback, timeout=300
    )


@pytest.mark.slow
def test_two_ranks_learn_as_one(tmp_path):
    alone, together = tmp_path / "alone", tmp_path / "together"
    processes = run_python(PROGRAM, alone), torchrun(together)
    assert [process.returncode for process in processes] == [0, 0], [process.stderr for process in processes]
    single, first, second = (
        torch.load(path, weights_only=True) for path in (alone / "rank0.pt", *sorted(together.glob("*.pt")))
    )
    for name in ("update", "weights", "metrics"):
        assert_identical(first[name], second[name])
    assert 1 < first["update"]["steps"] < 30  # The KL limit stopped it.
    torch.testing.assert_close(first["update"], single["update"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(first["graphed"], first["update"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(first["contrary"], single["contrary"], rtol=1e-3, atol=1e-5)  # A changed loss.
    assert not torch.allclose(first["contrary"]["critic.0.weight"], first["update"]["critic.0.weight"], atol=1e-3)
    # One for each of the three steps' statistics; then one for each epoch's advantages, and one for its minibatch.
    assert first["reductions"] == 3 + 2 * (first["update"]["steps"] + 1)
    assert first["votes"] == second["votes"] == [True, False]
    assert first["gathers"] == 2  # Of four times between iterations, only the first and the last save.
    assert first["saved"] == ["ckpt_1.pt", "ckpt_3.pt"]  # A signal to the other rank stopped both after two.
    assert len(first["actions"]) == len(single["actions"]) // 2
    assert not torch.isin(first["actions"], second["actions"]).any()

    assert processes[1].stdout.count("x 2 ranks") == 3  # Once in each run.
    assert json.loads((together / "run/config.json").read_text())["ranks"] == 2
    assert len(list(together.glob("*/videos/*.mp4"))) == len(list(alone.glob("*/videos/*.mp4")))
    one, two = (
        [(row["step"], row.get("train/episodes")) for row in read_metrics(f / "run")] for f in (alone, together)
    )
    assert two == one
    for results in (first, second):
        assert_identical(results["resumed"], first["weights"])


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_job(tmp_path):
    process = torchrun(tmp_path, "die")
    assert process.returncode != 0
    assert "exitcode: 7" in process.stderr.replace("exitcode  :", "exitcode:")
    assert not (tmp_path / "run/final_ckpt.pt").exists()
