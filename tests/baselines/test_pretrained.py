"""The policies that come with the package."""

import pytest
import scipy.stats

from helpers import run_ppo
from manibench import cli
from manibench.baselines import evaluate, load_policy
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.pretrained import FOLDER, pretrained_policies
from manibench.envs import UsageError

EPISODES = 32


@pytest.mark.slow
@pytest.mark.parametrize("name", pretrained_policies())
def test_each_does_as_well_as_when_it_was_made(name):
    """Another processor gives other last bits, and so other outcomes. The limit is the binomial's 0.1 % tail."""
    recorded = read_checkpoint(name).provenance["success_once"]
    fewest = scipy.stats.binom.ppf(0.001, EPISODES, min(recorded, 0.99))
    assert fewest > 0
    assert EPISODES * evaluate(load_policy(name), episodes=EPISODES, num_threads=1).success_once >= fewest


def test_they_load_and_are_small_and_say_how_they_were_made():
    assert sum(file.stat().st_size for file in FOLDER.glob("*.pt")) < 12e6
    for name in pretrained_policies():
        checkpoint = read_checkpoint(name)
        assert checkpoint.training is None
        assert checkpoint.env_kwargs["env_id"] in name
        assert checkpoint.env_kwargs["env_id"] in " ".join(checkpoint.provenance["commands"])
        assert (load_policy(name).agent.spec.image_shape is not None) == name.endswith(":rgb")


def test_an_unknown_name_lists_those_that_exist():
    with pytest.raises(UsageError, match=r"(?s)no pretrained:PickCube-v9.*pretrained:PickCube-v1\n"):
        load_policy("pretrained:PickCube-v9")


def test_commands_take_their_names_and_write_nothing_into_the_package(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before, name = sorted(FOLDER.iterdir()), "pretrained:PushCube-v1"
    cli.main(["evaluate", name, "--episodes=2"])
    assert "manibench ppo --env_id PushCube-v1" in capsys.readouterr().out
    cli.main(["demos", f"--checkpoint={name}", "--count=2"])
    run_ppo("state", tmp_path, f"--checkpoint={name}", "--evaluate", "--num_eval_steps=2")
    assert list((tmp_path / "runs/pretrained").rglob("*.mp4"))
    assert sorted(FOLDER.iterdir()) == before
