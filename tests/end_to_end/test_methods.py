"""A researcher's own method, through every tool that must know of it."""

import json
import runpy
import shutil
from dataclasses import dataclass

import gymnasium
import h5py
import pytest
import torch

from helpers import PICK_CUBE, ROOT, TINY, assert_identical, decode, read_metrics, run_ppo, run_python
from manibench import cli
from manibench.baselines import (
    AgentSpec,
    GradientStep,
    Method,
    configure,
    default_agent,
    evaluate,
    load_policy,
    parse_args,
    train,
)
from manibench.baselines.networks.tuned import TunedStateAgent
from manibench.envs import UsageError
from manibench.envs.tasks import TASKS, register_task
from manibench.wrappers import ActionRepeatWrapper, FrameStack
from own_method import Stacked

pytestmark = pytest.mark.slow

EXAMPLE, USER = ROOT / "examples/own_method.py", ROOT / "tests/data/user_method.py"
Contrary, small_actions = (runpy.run_path(str(USER))[name] for name in ("Contrary", "small_actions"))
QUICK = [*TINY, "--no_capture_video", "--no_anneal_lr", "--action_coef=0", "--num_eval_steps=1"]


def run(folder, *flags, obs_mode="state", **parts):
    argv = [*QUICK, f"--run_dir={folder.parent}", f"--exp_name={folder.name}", *flags]
    return train(parse_args(obs_mode, argv, method=parts.get("method")), **parts)


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        cli.main([str(word) for word in words])
    assert stop.value.code == 2
    return capsys.readouterr().err


def weights(folder):
    return torch.load(folder / "final_ckpt.pt", weights_only=True)["weights"]


def method_with(wrap):
    return dataclass(frozen=True)(type("Wrapped", (Method,), {"wrap": lambda self, env: wrap(env)}))


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    flags = ["--frames=3", "--repeat", "2", "--width=16", "--method=stacked", "--protocol_episodes=2"]
    flags += ["--render_mode=sensors", "--no_anneal_lr", "--env_kwargs", "max_episode_steps=7"]
    process = run_python(EXAMPLE, *TINY, f"--run_dir={folder}", "--exp_name=run", *flags)
    assert process.returncode == 0, process.stderr
    return folder / "run"


def test_the_example_records_its_flags_wrappers_and_metrics(example_run):
    description = json.loads((example_run / "config.json").read_text())
    assert {name: description["config"][name] for name in ("frames", "bound_coef", "method")} == {
        "frames": 3, "bound_coef": 0.1, "method": "stacked",
    }  # fmt: skip
    record = description["method_record"]
    assert record["wrappers"] == [{"name": "ActionRepeatWrapper", "argument": 2}, {"name": "FrameStack", "argument": 3}]
    assert (record["algorithm"], record["agent"], record["loss"]) == ("ppo", "LayerNormAgent", "Stacked.extra_loss")
    assert {"method/clipped_actions", "losses/extra"} <= set().union(*read_metrics(example_run))
    assert weights(example_run)["actor.0.weight"].shape == (16, 3 * 35)
    assert len(decode(example_run / "videos/1.mp4")[0]) == 1 + 4  # Seven steps take four actions.


def test_own_flags_are_typed_and_reach_the_help(capsys):
    with pytest.raises(SystemExit):
        parse_args("state", ["--help"], method=Stacked)
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "--frames N How many observations the policy sees at once. [2]" in shown
    assert "Parallel training envs" in shown
    with pytest.raises(SystemExit):
        parse_args("state", ["--frames=many"], method=Stacked)

    @dataclass(frozen=True)
    class Clashing(Method):
        gamma: float = 0.5

    with pytest.raises(UsageError, match="--gamma is one of manibench's own"):
        parse_args("state", [], method=Clashing)
    with pytest.raises(UsageError, match="pass their method"):
        train(parse_args("state", ["--frames=3"], method=Stacked))


def test_every_command_needs_the_examples_code_and_then_applies_it(example_run, tmp_path, capsys):
    checkpoint = example_run / "final_ckpt.pt"
    view = ["view", "--checkpoint", checkpoint, "--episodes=1", "--video", tmp_path / "v.mp4"]
    score = ["evaluate", checkpoint, "--episodes=2", "--json", tmp_path / "r.json"]
    for words in (view, score, ["demos", "--checkpoint", checkpoint]):
        assert "--import_module" in refusal(capsys, *words)
    for words in (["export", checkpoint, "--format=onnx"], ["parity", "--checkpoint", checkpoint]):
        assert "trained in ActionRepeatWrapper, FrameStack" in refusal(capsys, *words, "--import_module", EXAMPLE)
    for words in (view, score):
        cli.main([*map(str, words), f"--import_module={EXAMPLE}"])
    assert len(decode(tmp_path / "v.mp4")[0]) == 1 + 7
    in_training, now = (json.loads(path.read_text()) for path in (example_run / "protocol.json", tmp_path / "r.json"))
    assert now["episodes"] == in_training["episodes"]


def test_the_example_resumes_with_its_flags_and_only_with_its_code(example_run, tmp_path, capsys):
    folder = shutil.copytree(example_run, tmp_path / "run")
    assert "began with the method Stacked" in refusal(capsys, "ppo", "--resume", folder, "--total_timesteps=48")
    with pytest.raises(UsageError, match="began with --frames 3"):
        parse_args("state", [f"--resume={folder}", "--frames=2"], method=Stacked)
    cli.main(["ppo", f"--resume={folder}", "--total_timesteps=48", f"--import_module={EXAMPLE}"])
    assert [row["step"] for row in read_metrics(folder) if "method/clipped_actions" in row] == [16, 32, 48]
    evaluation = [
        "--evaluate",
        f"--checkpoint={folder / 'final_ckpt.pt'}",
        "--num_eval_envs=2",
        "--render_mode=sensors",
    ]
    result = train(parse_args("state", evaluation, method=Stacked), method=Stacked)
    assert result.metrics["return"] == read_metrics(folder)[-1]["eval/return"]
    with h5py.File(folder / "test_videos/trajectory.h5") as file:  # It has the task's own steps, so it replays.
        assert (file["traj_0/obs"].shape, file["traj_0/actions"].shape) == ((8, 35), (7, 8))


def test_a_subclass_with_the_defaults_weights_is_never_scored_as_the_default(tmp_path, capsys):
    result = run(tmp_path / "run", "--learning_rate=0.02", make_agent=Contrary)
    words = ["evaluate", result.folder / "final_ckpt.pt", "--episodes=2", "--json", tmp_path / "r.json"]
    message = refusal(capsys, *words)
    assert "holds a Contrary" in message
    assert "--import_module" in message
    cli.main([*map(str, words), f"--import_module={USER}"])
    scored = json.loads((tmp_path / "r.json").read_text())["return"]["mean"]
    assert scored == pytest.approx(evaluate(result.policy, episodes=2).mean_return)

    namesake = type("TunedStateAgent", (TunedStateAgent,), {"__module__": "mine"})
    with pytest.raises(UsageError, match="of your own"):
        load_policy(run(tmp_path / "namesake", make_agent=namesake).folder / "final_ckpt.pt")


def test_a_run_with_a_loss_resumes_with_it_or_not_at_all(tmp_path, capsys):
    whole = run(tmp_path / "whole", "--total_timesteps=64", extra_loss=small_actions).folder
    folder = run(tmp_path / "short", extra_loss=small_actions).folder
    before = (folder / "metrics.jsonl").read_bytes()
    assert "began with the extra_loss small_actions" in refusal(capsys, "ppo", "--resume", folder)
    with pytest.raises(UsageError, match="would go on with lambda"):
        train(configure(resume=folder), extra_loss=lambda *_: torch.zeros(()))
    assert (folder / "metrics.jsonl").read_bytes() == before
    cli.main(["ppo", f"--resume={folder}", "--total_timesteps=64", f"--import_module={USER}"])
    assert_identical(weights(folder), weights(whole))


def test_a_released_run_that_had_a_loss_is_not_resumed_without_one(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/data/run_v2", tmp_path / "run")
    metrics = folder / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"losses/entropy"', '"losses/extra": 0.1, "losses/entropy"'))
    assert "extra_loss" in refusal(capsys, "ppo", "--resume", folder, "--total_timesteps=48")
    train(configure(resume=folder, total_timesteps=48, protocol_episodes=0), extra_loss=small_actions)
    assert read_metrics(folder)[-1]["step"] == 48


@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_our_wrappers_resume_exactly_and_load_without_the_users_code(tmp_path, obs_mode):
    method = method_with(lambda env: FrameStack(ActionRepeatWrapper(env, 2), 3))
    flags = ["--env_kwargs", "max_episode_steps=11"]
    whole = run(tmp_path / "whole", "--total_timesteps=64", *flags, obs_mode=obs_mode, method=method)
    folder = run(tmp_path / "short", *flags, obs_mode=obs_mode, method=method).folder
    train(configure(resume=folder, total_timesteps=64), method=method)
    assert_identical(weights(folder), weights(whole.folder))
    policy = load_policy(folder / "final_ckpt.pt")
    env = policy.make_env(num_envs=2)
    env.step(policy(env.reset(seed=0)[0]))
    assert env.unwrapped.elapsed_steps.tolist() == [2, 2]
    assert evaluate(policy, episodes=2) == evaluate(whole.policy, episodes=2)


def test_demos_under_wrappers_hold_the_tasks_own_steps_up_to_the_first_success(tmp_path, capsys):
    content = torch.load(PICK_CUBE, weights_only=True) | {"format_version": 3, "training": None}
    content["method"] = {"agent": "TunedStateAgent", "wrappers": [{"name": "ActionRepeatWrapper", "argument": 2}]}
    torch.save(content, tmp_path / "repeats.pt")
    output = tmp_path / "demos.h5"
    cli.main(["demos", f"--checkpoint={tmp_path / 'repeats.pt'}", "--count=4", f"--output={output}"])
    with h5py.File(output) as file:
        assert len(file) == 4
        for episode in file.values():
            actions, success = episode["actions"][:], episode["success"][:]
            assert (actions[1::2] == actions[:-1:2]).all()
            assert success.nonzero()[0].tolist() == [len(actions) - 1]


class WithTime(gymnasium.ObservationWrapper):
    """Written as ManiSkill's observation wrappers are."""

    def __init__(self, env):
        self.base_env = env.unwrapped
        super().__init__(env)
        self.base_env.update_obs_space(self.observation(self.base_env._init_raw_obs))

    def observation(self, observation):
        return torch.cat([observation, self.base_env.elapsed_steps[:, None] / 50], dim=1)


def test_maniskills_idiom_for_observation_wrappers(make_env, tmp_path):
    assert WithTime(WithTime(make_env(num_envs=2))).unwrapped.single_observation_space.shape == (37,)
    method = method_with(WithTime)
    checkpoint = run(tmp_path / "run", "--protocol_episodes=1", method=method).folder / "final_ckpt.pt"
    assert load_policy(checkpoint, method=method).agent.spec.state_size == 36
    with pytest.raises(UsageError, match="wrappers of Wrapped: WithTime"):
        load_policy(checkpoint)
    with pytest.raises(UsageError, match=r"these wrappers: WithTime. Here they are: FrameStack"):
        evaluate(load_policy(checkpoint, method=method_with(lambda env: FrameStack(env, 1))), episodes=1)


def test_a_wrapper_cannot_change_the_protocols_score(tmp_path):
    generous = method_with(lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: reward + 100))
    result = run(tmp_path / "run", method=generous)
    assert result.metrics["return"] > 100
    assert evaluate(result.policy, episodes=2).mean_return < 50


def test_a_report_has_a_row_for_each_method_whatever_the_threads_and_videos(tmp_path, capsys):
    class Wide(TunedStateAgent):
        def __init__(self, spec):
            super().__init__(spec)
            self.spare = torch.nn.Linear(1, 1)

    for seed, make_agent in enumerate((Contrary, Wide, default_agent)):
        run(tmp_path / str(seed), f"--seed={seed}", "--protocol_episodes=2", make_agent=make_agent)
    incidental = ["--num_threads=1", "--capture_video", "--render_mode=sensors", "--eval_freq=9", "--seed=7"]
    run(tmp_path / "other machine", *incidental, "--protocol_episodes=2")
    run(tmp_path / "named", "--protocol_episodes=2", "--method=my idea")
    cli.main(["report", str(tmp_path), f"--output={tmp_path / 'out'}"])
    groups = json.loads((tmp_path / "out/results.json").read_text())["groups"]
    assert {group["label"].split(",")[0]: len(group["protocol"]) for group in groups} == {
        "Contrary": 1, "Wide": 1, "PPO": 2, "my idea": 1,
    }  # fmt: skip


def test_a_subclass_of_a_task_inherits_its_preset_and_says_so(tmp_path, capsys):
    register_task("MyPush-v1")(type("MyPush", (TASKS["PushCube-v1"],), {"__module__": "mine"}))
    for obs_mode in ("state", "rgb"):
        mine, parent = (vars(configure(env_id=name, obs_mode=obs_mode)) for name in ("MyPush-v1", "PushCube-v1"))
        assert mine | {"env_id": "PushCube-v1"} == parent
    run_ppo("state", tmp_path, *QUICK, "--env_id=MyPush-v1")
    assert "MyPush-v1 inherits the preset of PushCube-v1" in capsys.readouterr().out


@pytest.mark.parametrize("choice", [{"privileged_size": 35}, {"encoder": "patches"}, {"encoder": "keypoints"}], ids=str)
def test_the_image_size_moves_no_layer_between_the_optimisers(choice):
    def on_muon(size):
        agent = default_agent(AgentSpec("tuned", 8, 25, (size, size, 3), **choice))
        return [
            name for name, state in GradientStep(agent, None, muon=True).state_dict().items() if "step" not in state
        ]

    assert on_muon(40) == on_muon(64) == on_muon(16)
    assert "actor_mean.0.weight" in on_muon(40)
    assert "encoder.dense.weight" not in on_muon(40)


@pytest.mark.slow
def test_a_sweep_runs_a_users_script_with_its_flags(tmp_path, capfd):
    words = ["sweep", f"--script={EXAMPLE}", "--tasks", "PushCube-v1", "--seeds", "3", f"--run_dir={tmp_path}", "--"]
    for _ in range(2):
        cli.main([*words, *QUICK, "--frames=4"])
    assert capfd.readouterr().out.count("# finished") == 1
    (folder,) = tmp_path.iterdir()
    config = json.loads((folder / "config.json").read_text())["config"]
    assert (config["frames"], config["seed"]) == (4, 3)
