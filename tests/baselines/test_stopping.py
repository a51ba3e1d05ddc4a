"""Evaluating when training success suggests it, and --stop_at_success."""

import json

import pytest

from helpers import assert_identical, read_metrics, run_ppo
from manibench.baselines import configure, load_policy, ppo
from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.runs.run_files import is_finished
from manibench.baselines.runs.schedule import EvaluationSchedule
from manibench.envs import UsageError

QUIET = ["--no_capture_video", "--num_eval_steps=1", "--total_timesteps=160", "--eval_freq=2"]


def evaluated_iterations(train_success, eval_success, **flags):
    """Iterations have 1,000 steps and end 64 episodes, and an evaluation takes 3,000 steps."""
    sizes = {"num_envs": 100, "num_steps": 10, "total_timesteps": 60_000, "eval_freq": 50, "eval_untrained": False}
    schedule, due = EvaluationSchedule(configure(**sizes | flags), 3000), []
    for done in range(1, 61):
        schedule.note({"step": 1000 * done, "train/episodes": 64, "train/success_once": train_success(done)})
        if schedule.is_due(done):
            due.append(done)
            schedule.note({"step": 1000 * done, "eval/episodes": 8, "eval/success_once": eval_success(done)})
    return due


def test_evaluations_come_early_until_one_reaches_the_goal():
    def train(done):
        return 0.8 if done >= 27 or done == 10 else 0.2  # One lucky rollout is not enough.

    def evaluation(done):
        return 0.92 if done >= 35 else 0.5

    assert evaluated_iterations(train, evaluation, eval_at_train_success=0.7) == [28, 31, 35, 50, 60]
    assert evaluated_iterations(train, evaluation, eval_at_train_success=None) == [50, 60]
    later = evaluated_iterations(train, evaluation, eval_at_train_success=0.7, stop_at_success=0.95)
    assert later == [28, 31, 35, 39, 43, 48, 50, 55, 60]


@pytest.fixture
def improving(monkeypatch):
    """Each evaluation scores a quarter more than the one before."""
    evaluate, calls = Evaluator.__call__, []

    def score(self, policy, title):
        metrics, video = evaluate(self, policy, title)
        calls.append(1)
        return metrics | {"success_once": min(1.0, 0.25 * (len(calls) - 1))}, video

    monkeypatch.setattr(Evaluator, "__call__", score)


def test_a_run_stops_with_its_final_checkpoint_and_can_be_carried_on(tmp_path, improving, capsys):
    folder = run_ppo("state", tmp_path, *QUIET, "--stop_at_success=0.5")
    assert "Stopping, as success_once has reached" in capsys.readouterr().out
    assert (read_metrics(folder)[-1]["step"], is_finished(folder)) == (64, True)
    assert_identical(*(load_policy(folder / name).state_dict() for name in ("final_ckpt.pt", "ckpt_5.pt")))

    rows = read_metrics(folder)
    ppo.main([f"--resume={folder}"])
    assert read_metrics(folder) == rows

    ppo.main([f"--resume={folder}", "--stop_at_success=None"])
    unstopped = run_ppo("state", tmp_path, *QUIET, name="unstopped")
    assert_identical(*(load_policy(each / "final_ckpt.pt").state_dict() for each in (folder, unstopped)))
    assert json.loads((unstopped / "config.json").read_text())["config"]["stop_at_success"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"stop_at_success": 95}, "from 0 to 1"), ({"stop_at_success": 0.9, "evaluate": True}, "--evaluate")],
)
def test_a_goal_that_cannot_apply_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        configure(**flags)
