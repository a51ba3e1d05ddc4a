"""`--relative_poses`."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from helpers import run_ppo
from manibench.baselines import Method, configure, default_agent, load_policy, train
from manibench.baselines.networks.relative_poses import RelativePoses
from manibench.baselines.policies.inputs import AgentInputs
from manibench.envs import UsageError
from manibench.wrappers import FrameStack


@pytest.mark.parametrize("seed", range(3))
def test_two_poses_and_a_point_as_scipy_sees_them(seed):
    random = np.random.default_rng(seed)
    (a, b, point), (turn_a, turn_b) = random.normal(0, 0.1, (3, 3)), Rotation.random(2, random)
    state = [a, turn_a.as_quat(scalar_first=True), point, b, -turn_b.as_quat(scalar_first=True)]
    offsets = [b - a, point - a, point - b, *turn_a.inv().apply([b - a, point - a])]
    offsets += [*turn_b.inv().apply([a - b, point - b])]
    axes = [turn.apply(np.eye(3)[:2]) for turn in (turn_a, turn_b, turn_a.inv() * turn_b)]
    expected = np.concatenate([np.arcsinh(100 * np.ravel(offsets)), np.ravel(axes)])

    features = RelativePoses(pose_columns=(0, 10), point_columns=(7,))
    got = features(torch.tensor(np.concatenate(state), dtype=torch.float32)[None])
    assert got.shape == (1, features.size)
    np.testing.assert_allclose(got[0], expected, atol=1e-4)


def test_the_columns_hold_the_tasks_poses_and_points(make_env):
    env = AgentInputs(make_env("PickCube-v1", num_envs=2))
    spec, state, world = env.with_relative_poses(env.agent_spec("tuned")), env.get_obs()["state"], env.base_env.world
    poses = [state[:, first : first + 7] for first in spec.pose_columns]
    torch.testing.assert_close(poses, [world.robot.tcp.pose, world.actor("cube").pose])
    torch.testing.assert_close(
        [state[:, first : first + 3] for first in spec.point_columns], [world.actor("goal_site").p]
    )


@pytest.mark.parametrize(("task", "ball"), [("PlaceSphere-v1", "sphere"), ("RollBall-v1", "ball")])
def test_a_tuned_policy_sees_where_a_ball_is_and_not_how_it_is_turned(make_env, task, ball):
    env = AgentInputs(make_env(task, num_envs=1))
    agent = default_agent(env.with_relative_poses(env.agent_spec("tuned")))

    def action_with(pose):
        state = env.base_env.get_state_dict()
        state["actors"][ball][:, :7] = torch.tensor(pose)
        env.base_env.set_state_dict(state)
        return agent.action_mean(agent.prepare(env.get_obs()))

    action = action_with([0.0, 0.1, 0.1, 1.0, 0.0, 0.0, 0.0])
    assert torch.equal(action, action_with([0.0, 0.1, 0.1, 0.5, 0.5, -0.5, 0.5]))
    assert not torch.equal(action, action_with([0.0, 0.2, 0.1, 1.0, 0.0, 0.0, 0.0]))


def test_a_checkpoint_keeps_its_choice(tmp_path, capsys):
    flags = ["--no_capture_video", "--num_eval_steps=1"]
    checkpoint = run_ppo("state", tmp_path, "--relative_poses", *flags) / "final_ckpt.pt"
    assert len(load_policy(checkpoint).agent.spec.pose_columns) == 2
    with pytest.raises(SystemExit, match="2"):
        run_ppo("state", tmp_path, f"--checkpoint={checkpoint}", "--no_relative_poses", *flags, name="other")
    assert "trained with relative_poses True" in capsys.readouterr().err


def test_it_is_refused_where_a_wrapper_may_have_moved_the_columns(tmp_path):
    class Stacked(Method):
        def wrap(self, env):
            return FrameStack(env, 2)

    config = configure(relative_poses=True, run_dir=str(tmp_path), num_eval_envs=1)
    with pytest.raises(UsageError, match="--relative_poses needs"):
        train(config, method=Stacked)
    assert not list(tmp_path.iterdir())
