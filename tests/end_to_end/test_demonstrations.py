"""Learning from demonstrations: PPO's --demos, and behaviour cloning."""

import json
import shutil

import h5py
import pytest
import torch

from helpers import assert_identical, read_metrics, run_ppo
from manibench import cli
from manibench.baselines import ActionChunks, Agent, AgentSpec, bc, configure, imitation_loss, load_policy, make_config
from manibench.baselines.networks.agent import with_memory
from manibench.baselines.networks.chunks import ChunkAgent
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.runs.config import DemoSettings
from manibench.baselines.runs.demonstrations import DemonstrationStarts, load_demonstrations

BRIEFLY = ["--no_capture_video", "--env_kwargs", "max_episode_steps=3", "--num_eval_envs=2", "--protocol_episodes=2"]


def record(path, *flags, env_id="PickCube-v1", count=3):
    cli.main(["demos", env_id, f"--count={count}", f"--output={path}", *flags])
    return path


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return record(tmp_path_factory.mktemp("demos") / "t.h5", "--noise=0.1")


def loaded(path, make_env):
    env = AgentInputs(make_env("PickCube-v1", num_envs=2))
    return load_demonstrations(DemoSettings(demos=str(path)), lambda _: env, torch.device("cpu"))


def run_bc(run_dir, *flags, name="run"):
    cli.main(["bc", f"--run_dir={run_dir}", f"--exp_name={name}", *flags])
    return run_dir / name


@pytest.mark.parametrize("as_maniskills", [False, True])
def test_the_inputs_are_what_was_observed_in_the_recording(demos, make_env, tmp_path, as_maniskills):
    """ManiSkill's files have no contact forces, from which the column `is_grasped` comes."""
    for suffix in (".h5", ".json"):
        shutil.copy(demos.with_suffix(suffix), tmp_path)
    with h5py.File(tmp_path / "t.h5", "r+") as file:
        observations = torch.cat([torch.from_numpy(episode["obs"][:-1]) for episode in file.values()])
        labels = torch.cat([torch.from_numpy(episode["actions"][:]) for episode in file.values()])
        for episode in file.values() if as_maniskills else ():
            del episode["env_states/contacts"]
    got = loaded(tmp_path / "t.h5", make_env)
    torch.testing.assert_close(got.inputs["state"], observations, rtol=0, atol=1e-4)
    assert_identical(got.actions, labels)
    assert got.last_rows.unique().tolist() == (torch.tensor(got.lengths).cumsum(0) - 1).tolist()


def test_where_the_labels_go_two_ways_the_loss_is_least_on_the_commoner():
    labels, guesses = torch.tensor([[1.0]] * 3 + [[-1.0]] * 2), torch.linspace(-1, 1, 201)
    losses = torch.stack([imitation_loss(guess.expand(5, 1), labels) for guess in guesses])
    assert guesses[losses.argmin()] > 0.9  # Their mean is 0.2.
    assert imitation_loss(labels, labels) == pytest.approx(0, abs=1e-7)


def test_a_precise_tasks_preset_has_relative_poses_from_state_and_not_from_pixels(tmp_path):
    path = str(record(tmp_path / "t.h5", env_id="PullCubeTool-v1", count=1))
    assert configure(demos=path).relative_poses
    assert not configure(demos=path, obs_mode="rgb").relative_poses
    assert not configure(demos=path, relative_poses=False).relative_poses


def test_a_share_of_episodes_start_from_the_demonstrations_and_the_rest_as_ever(demos, make_env):
    env, plain = (make_env("PickCube-v1", num_envs=200) for _ in range(2))
    known = loaded(demos, make_env)
    starts = DemonstrationStarts(env, known, share=0.3)
    assert_identical(starts.reset(seed=0)[0], plain.reset(seed=0)[0])
    got, usual = (each.reset(options={"env_idx": range(150)})[0] for each in (starts, plain))
    replaced = (got != usual).any(dim=1)
    assert 30 < replaced[:150].sum() < 60
    assert not replaced[150:].any()
    assert_identical(starts.from_demos, replaced)
    assert (got[replaced, None] - known.inputs["state"]).abs().amax(dim=2).amin(dim=1).max() < 1e-4


@pytest.mark.parametrize("obs_mode", ["state", pytest.param("rgb", marks=pytest.mark.slow)])
def test_ppo_from_demonstrations_resumes_exactly_and_is_reported_apart(demos, tmp_path, capsys, obs_mode):
    flags = [f"--demos={demos}", "--clone_steps=3", "--demo_starts=0.5", "--no_anneal_lr", *BRIEFLY]
    whole = run_ppo(obs_mode, tmp_path / "runs", *flags)
    assert "NOT from scratch" in capsys.readouterr().out
    assert all(row["losses/imitation"] > 0 for row in read_metrics(whole) if "losses/entropy" in row)
    broken = run_ppo(obs_mode, tmp_path, *flags, "--total_timesteps=16")
    cli.main(["ppo", f"--resume={broken}", "--total_timesteps=32"])
    assert_identical(*(read_checkpoint(each / "final_ckpt.pt").weights for each in (whole, broken)))
    cli.main(["report", str(whole), f"--output={tmp_path / 'report'}"])
    assert "from demonstrations" in (tmp_path / "report/table.md").read_text()
    cli.main(["evaluate", str(whole / "final_ckpt.pt"), "--episodes=1"])
    assert "learned from demonstrations" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env_id=PushCube-v1"], "recorded with env_id 'PickCube-v1'"),
        (["--control_mode=pd_joint_pos"], "manibench replay --control_mode pd_joint_pos"),
        (["--num_demos=4"], "has 3 episodes"),
        (["--demos=None", "--demo_starts=0.5"], "--demo_starts needs --demos"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused_before_anything_is_written(demos, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run_ppo("state", tmp_path, f"--demos={demos}", *flags)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_chunk_is_played_to_its_length_and_then_predicted_again():
    agent = ChunkAgent(AgentSpec("tuned", action_size=2, state_size=3), chunk_size=5, play=3)
    inputs = [agent.prepare({"state": torch.full((1, 3), float(step))}) for step in range(5)]
    memory, played = torch.zeros(1, agent.memory_size), []
    for each in inputs:
        remembered, memory = with_memory(agent, each, memory)
        played.append(agent.action_mean(remembered)[0])
    assert_identical(torch.stack(played), torch.cat([agent.chunk(inputs[0])[0, :3], agent.chunk(inputs[3])[0, :2]]))


@pytest.mark.parametrize("flags", [[], pytest.param(["--obs_mode=rgb", "--image_size=32"], marks=pytest.mark.slow)])
def test_cloning_resumes_exactly_and_its_checkpoint_needs_no_code(demos, tmp_path, capsys, flags):
    flags = [f"--demos={demos}", "--minibatch_size=2", "--total_timesteps=400", "--eval_freq=1", "--play=2", *flags]
    whole = run_bc(tmp_path, *flags, *BRIEFLY)
    broken = shutil.copytree(whole, tmp_path / "broken")
    for name in ("ckpt_3.pt", "final_ckpt.pt"):
        (broken / name).unlink()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["ppo", f"--resume={broken}"])
    assert "manibench bc --resume" in capsys.readouterr().err
    cli.main(["bc", f"--resume={broken}"])
    assert_identical(*(read_checkpoint(each / "final_ckpt.pt").weights for each in (whole, broken)))
    assert load_policy(whole / "final_ckpt.pt").agent.memory_size == 1 + 2 * 8
    cli.main(["report", str(whole), f"--output={tmp_path / 'report'}"])
    assert "BC, " in (tmp_path / "report/table.md").read_text()


def test_episodes_that_start_from_a_demonstration_are_logged_apart(demos, tmp_path):
    flags = [f"--demos={demos}", "--clone_steps=0", "--demo_starts=1", "--no_stagger_episodes", *BRIEFLY]
    rows = read_metrics(run_ppo("state", tmp_path, *flags, "--total_timesteps=48"))
    counts = [sum(row.get(f"{group}/episodes", 0) for row in rows) for group in ("train", "demo_starts")]
    assert counts == [4, 12]  # Each of four envs plays four episodes, of which the first is the task's own.


def test_a_run_from_a_checkpoint_inherits_its_demonstrations(tmp_path, capsys):
    folder = run_ppo("state", tmp_path, "--checkpoint=pretrained:PokeCube-v1", *BRIEFLY)
    cli.main(["ppo", f"--resume={folder}", "--total_timesteps=48"])
    assert read_checkpoint(folder / "final_ckpt.pt").provenance["demos"] == "PokeCube.h5"
    cli.main(["report", str(folder), f"--output={tmp_path / 'report'}"])
    assert "from demonstrations, from a checkpoint" in (tmp_path / "report/table.md").read_text()


@pytest.mark.parametrize("flags", [[], ["--obs_mode=rgb", "--image_size=16"]], ids=["state", "rgb"])
def test_ppo_starts_from_a_clones_actions(demos, tmp_path, flags):
    flags = [f"--demos={demos}", "--minibatch_size=4", "--total_timesteps=400", *flags, *BRIEFLY]
    cloned = run_bc(tmp_path, *flags, name="clone") / "final_ckpt.pt"
    clone = load_policy(cloned)
    folder = run_ppo(clone.env_kwargs["obs_mode"], tmp_path, f"--checkpoint={cloned}", *BRIEFLY)
    observation, _ = clone.make_env(num_envs=3).reset(seed=0)
    assert clone(observation).abs().max() > 0.1
    torch.testing.assert_close(load_policy(folder / "ckpt_1.pt")(observation), clone(observation))
    assert read_checkpoint(folder / "final_ckpt.pt").provenance["demos"] == "t.h5"


class ActorAlone(Agent):
    def __init__(self, spec):
        super().__init__(spec)
        self.layer = torch.nn.Linear(spec.state_size, spec.action_size)

    def action_mean(self, inputs):
        return self.layer(inputs["state"])


class ChunksWithEncoder(ActionChunks):
    def make_encoder(self, spec):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.Flatten())


@pytest.mark.parametrize(
    ("flags", "parts", "layer"),
    [
        ({}, {"make_agent": ActorAlone}, "layer.weight"),
        ({"obs_mode": "rgb", "image_size": 16}, {"method": ChunksWithEncoder}, "features.encoder.0.weight"),
    ],
)
def test_cloning_trains_a_users_network(demos, tmp_path, flags, parts, layer):
    flags = flags | {"minibatch_size": 8, "total_timesteps": 1600, "num_eval_envs": 1, "num_eval_steps": 1}
    flags |= {"capture_video": False, "protocol_episodes": 0, "run_dir": str(tmp_path)}
    folder = bc.train(make_config(bc.Config, demos=str(demos), **flags), **parts).folder
    first, second = (row["losses/imitation"] for row in read_metrics(folder) if "losses/imitation" in row)
    assert second < first
    trained = load_policy(folder / "final_ckpt.pt", **parts).agent.state_dict()
    assert not torch.equal(trained[layer], read_checkpoint(folder / "ckpt_1.pt").weights[layer])


@pytest.mark.slow
def test_a_run_does_not_resume_on_other_demonstrations(tmp_path, capsys):
    path = record(tmp_path / "t.h5", env_id="PushCube-v1", count=1)
    folder = run_bc(tmp_path, f"--demos={path}", "--minibatch_size=1", "--total_timesteps=100", *BRIEFLY)
    for suffix in (".h5", ".json"):
        path.with_suffix(suffix).unlink()
    record(path, "--seed=1", env_id="PushCube-v1", count=1)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bc", f"--resume={folder}", "--total_timesteps=200"])
    assert "has other episodes" in capsys.readouterr().err


@pytest.mark.slow
def test_cloning_learns_to_push_with_absolute_end_effector_actions(tmp_path):
    path = record(tmp_path / "t.h5", "--control_mode=pd_ee_pose", env_id="PushCube-v1", count=64)
    flags = ["--total_timesteps=153_600", "--num_eval_envs=2", "--protocol_episodes=64", "--no_capture_video"]
    folder = run_bc(tmp_path, f"--demos={path}", *flags)
    assert json.loads((folder / "protocol.json").read_text())["success_once"]["mean"] > 0.6


def test_ppo_clones_absolute_actions_from_their_mean(tmp_path):
    path = record(tmp_path / "t.h5", "--control_mode=pd_ee_pose", env_id="PushCube-v1", count=1)
    policy = load_policy(run_ppo("state", tmp_path, f"--demos={path}", "--clone_steps=1", *BRIEFLY) / "ckpt_1.pt")
    assert policy(policy.make_env().get_obs())[0, 3] == pytest.approx(3.14, abs=0.5)


@pytest.mark.slow
def test_cloning_learns_to_push(tmp_path):
    path = record(tmp_path / "t.h5", "--noise=0.1", env_id="PushCube-v1", count=100)
    folder = run_bc(tmp_path, f"--demos={path}", "--total_timesteps=256_000", "--no_capture_video")
    assert json.loads((folder / "protocol.json").read_text())["success_once"]["mean"] > 0.9
