"""Algorithms that are not ours: copies of ppo.py, and examples/own_algorithm.py."""

import ast
import json
import runpy
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import manibench.baselines
from helpers import ROOT, SCRIPTS, TINY, assert_identical, decode, read_metrics, run_ppo
from manibench import cli
from manibench.baselines import Method, RunConfig, make_config, ppo, started
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.runs import code_record
from manibench.envs import UsageError

SHORT = [
    *TINY,
    "--no_anneal_lr",
    "--render_mode=sensors",
    "--protocol_episodes=2",
    "--env_kwargs",
    "max_episode_steps=5",
]
QUIET = {"capture_video": False, "num_eval_envs": 1, "num_eval_steps": 1, "protocol_episodes": 0}


def weights(folder):
    return read_checkpoint(folder / "final_ckpt.pt").weights


def run_script(path, *flags):
    namespace = {"__name__": "copy_of_ppo", "__file__": str(path)}
    exec(compile(path.read_text(), path, "exec", dont_inherit=True), namespace)
    namespace["main"](list(flags))


def edit(path):
    before = path.read_text()
    path.write_text(before.replace("loss = policy_loss -", "loss = 3 * policy_loss -"))
    assert path.read_text() != before


def labels(tmp_path, *flags):
    cli.main(["report", str(tmp_path / "runs"), f"--output={tmp_path / 'report'}", *flags])
    groups = json.loads((tmp_path / "report/results.json").read_text())["groups"]
    return {group["label"]: sorted(group["protocol"]) for group in groups}


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(SCRIPTS["state"], tmp_path / "my_ppo.py")


@pytest.mark.parametrize("name", ["ppo", "ppo_rgb", "bc", "sac"])
def test_the_scripts_import_only_exported_names(name):
    nodes = list(ast.walk(ast.parse((ROOT / f"baselines/{name}.py").read_text())))
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("manibench")]
    exported = {"manibench.baselines": manibench.baselines.__all__, "manibench.envs": manibench.envs.__all__}
    assert ours
    assert [each.name for node in ours for each in node.names if each.name not in exported[node.module]] == []
    underscored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_"}
    assert underscored <= {"__post_init__", "__name__"}


def test_a_copy_of_ppo_trains_films_resumes_and_is_reported_as_ours_is(copy, tmp_path, capsys):
    ours, folder = run_ppo("state", tmp_path / "runs", *SHORT, name="ours"), tmp_path / "runs/copy"
    run_script(copy, *SHORT, "--total_timesteps=16", "--eval_freq=1", f"--run_dir={folder.parent}", "--exp_name=copy")
    with pytest.raises(SystemExit, match="2"):
        ppo.main([f"--resume={folder}", "--total_timesteps=32"])
    assert "began with the script my_ppo.py" in capsys.readouterr().err
    run_script(copy, f"--resume={folder}", "--total_timesteps=32")
    assert "code has changed" not in capsys.readouterr().err
    assert len(decode(folder / "videos/2.mp4")[0]) == 6
    assert read_metrics(folder)[1]["losses/policy_loss"] == read_metrics(ours)[1]["losses/policy_loss"]
    assert [(label.split(",")[0], seeds) for label, seeds in labels(tmp_path).items()] == [
        ("PPO", ["1"]),
        ("my_ppo.py", ["1"]),
    ]


@pytest.mark.parametrize(
    "mode",
    [["--num_threads=1"], ["--num_threads=2"], pytest.param(["--compile"], marks=pytest.mark.slow)],
    ids=["plain", "threads", "compiled"],
)
def test_an_edited_loss_changes_the_weights(copy, tmp_path, mode):
    """test_graphs.py and test_ranks.py have the other modes."""
    flags = [*TINY, "--no_capture_video", "--num_eval_steps=1", "--optimizer=adam", f"--run_dir={tmp_path}"]
    original = weights(run_ppo("state", tmp_path, *flags))
    edit(copy)
    for name, extra in (("mode", mode), ("plain", ["--num_threads=1"])):
        run_script(copy, *flags, *extra, f"--exp_name={name}")
    edited = weights(tmp_path / "mode")
    torch.testing.assert_close(edited, weights(tmp_path / "plain"), rtol=0, atol=3e-4)
    assert (edited["critic.0.weight"] - original["critic.0.weight"]).abs().max() > 1e-3


def test_edited_code_is_neither_pooled_nor_resumed_without_a_word(copy, tmp_path, capsys):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *words], cwd=tmp_path, text=True).strip()

    def run(seed):
        run_script(
            copy, *SHORT, "--no_capture_video", f"--run_dir={tmp_path}/runs", f"--exp_name={seed}", f"--seed={seed}"
        )
        return json.loads((tmp_path / f"runs/{seed}/config.json").read_text())["code"]

    for words in (["init", "-q"], ["add", copy.name], ["commit", "-qm", "PPO"]):
        git(*words)
    assert run(1)["git"]["my_ppo.py"] == {"commit": git("rev-parse", "HEAD"), "edited": False}
    copy.write_bytes(copy.read_bytes().replace(b"\n", b"\r\n"))  # As a checkout on Windows has it.
    run(2)
    edit(copy)
    code = run(3)
    assert "+    loss = 3 * policy_loss" in (tmp_path / f"runs/3/code_{code['digest']}.diff").read_text()
    capsys.readouterr()
    assert sorted(labels(tmp_path).values()) == [["1", "2"], ["3"]]
    assert "made by different code" in capsys.readouterr().err
    assert list(labels(tmp_path, "--ignore_code").values()) == [["1", "2", "3"]]

    run_script(copy, f"--resume={tmp_path}/runs/1", "--total_timesteps=48")
    assert "the code has changed since this run was last trained: my_ppo.py." in capsys.readouterr().err
    assert len(json.loads((tmp_path / "runs/1/config.json").read_text())["code"]["earlier"]) == 1


def test_only_an_edited_copy_counts_as_a_users_loss_for_cuda_graphs(copy, monkeypatch):
    monkeypatch.setattr(code_record, "_git_state", lambda paths: ("commit", ""))
    script = {"__name__": "__main__", "__file__": str(copy)}
    assert not code_record.is_edited_script(script)
    edit(copy)
    assert code_record.is_edited_script(script)
    assert not code_record.is_edited_script(vars(ppo))
    monkeypatch.setattr(code_record, "_git_state", lambda paths: ("commit", "+ an edit"))
    assert code_record.is_edited_script(vars(ppo))


def test_a_module_that_the_script_imports_counts_as_its_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "script.py").write_text(
        "from manibench.baselines import configure, train\nimport my_losses\n"
        "def loss(agent, batch, prediction): return my_losses.WEIGHT * prediction.mean.mean()\n"
        f"folder = train(configure(num_envs=2, num_steps=1, total_timesteps=2, run_dir={str(tmp_path)!r}, **{QUIET}),"
        " extra_loss=loss).folder"
    )
    (tmp_path / "my_losses.py").write_text("WEIGHT = 1")
    folder = runpy.run_path(str(tmp_path / "script.py"))["folder"]
    assert json.loads((folder / "config.json").read_text())["code"]["files"].keys() == {"script.py", "my_losses.py"}


def test_an_algorithm_with_a_replay_buffer_resumes_exactly_and_is_reported(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/own_algorithm.py"))
    flags = {"num_envs": 4, "num_steps": 3, "eval_freq": 1, "buffer_size": 20_000, "num_eval_envs": 2}
    flags |= {"capture_video": False, "protocol_episodes": 2, "env_kwargs": {"max_episode_steps": 4}}

    def train(**more):
        return example["train"](make_config(example["Config"], **more)).folder

    whole = train(**flags, total_timesteps=48, run_dir=str(tmp_path / "runs"))
    broken = train(**flags, total_timesteps=24, run_dir=str(tmp_path))
    assert_identical(weights(train(resume=broken, total_timesteps=48)), weights(whole))
    (large,) = whole.glob("large_*")
    assert large.name == "large_5.0.pt"
    assert (whole / "ckpt_5.pt").stat().st_size < large.stat().st_size / 5
    assert sum(row.get("train/episodes", 0) for row in read_metrics(whole)) == 12
    assert [label.split(",")[0] for label in labels(tmp_path)] == ["own_algorithm.py + Actor"]
    cli.main(["evaluate", str(whole / "final_ckpt.pt"), "--episodes=1", f"--import_module={example['__file__']}"])


@dataclass(frozen=True, kw_only=True)
class Idle(RunConfig):
    algorithm = "idle"
    batch_size = 10


def test_what_an_algorithm_would_ignore_or_a_checkpoint_could_not_hold_is_refused(tmp_path):
    class WithLoss(Method):
        def extra_loss(self, agent, batch, prediction):
            return torch.zeros(())

    class InNumpy:
        load_state_dict = None

        def state_dict(self):
            return {"rows": [np.zeros(3)]}

    config = make_config(Idle, run_dir=str(tmp_path), total_timesteps=10, **QUIET)
    with pytest.raises(UsageError, match="idle would not use the method's extra_loss"):
        started(config, WithLoss)
    with started(config) as run:
        run.keep(table=InNumpy())
        with pytest.raises(UsageError, match=r"The state of table holds a numpy\.ndarray"):
            next(run.iterations())
