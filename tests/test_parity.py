"""Our tasks against ManiSkill's, and the checks against tasks that were broken on purpose."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from helpers import ROOT, decode, edit_state
from manibench import cli
from manibench.baselines import load_policy
from manibench.cli.parity import checks
from manibench.cli.parity.episodes import play
from manibench.envs import make
from manibench.envs.robots.controllers import JointControl
from manibench.envs.robots.panda import ARM
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.push_cube import PushCube


def test_push_cube_is_maniskills_push_cube(vulkan, tmp_path, capsys):
    """With the policy that `manibench parity` trained: a new one would differ with the CPU, and so would the verdict.

    Train it again whenever the physics changes.
    """
    outputs = [f"--json={tmp_path / 'parity.json'}", f"--video={tmp_path}"]
    cli.main(["parity", "PushCube-v1", f"--checkpoint={ROOT / 'tests/data/push_cube_policy.pt'}", *outputs])
    results = json.loads((tmp_path / "parity.json").read_text())["tasks"]["PushCube-v1"]
    assert [check for check in results if not check["passed"]] == []
    table = capsys.readouterr().out
    assert all(f"IoU of {name}" in table for name in ("arm", "cube", "goal_region", "table-workspace"))
    assert "points lost over 100 episodes" in table
    assert decode(tmp_path / "PushCube-v1.mp4")[0].shape == (51, 512, 1024, 3)


def test_the_tools_quaternion_has_maniskills_sign_past_half_a_turn(vulkan, make_env):
    envs = [make_env(num_envs=2, sim_backend=backend, num_threads=1) for backend in ("mujoco_cpu", "physx_cpu")]
    state = envs[0].get_state_dict()
    for env in envs:
        env.set_state_dict(state)
        edit_state(env, "panda", 13 + 5, [3.1, 3.2])
    torch.testing.assert_close(envs[0].get_obs(), envs[1].get_obs(), rtol=0, atol=1e-4)


@dataclass(frozen=True, kw_only=True)
class Broken(PushCube):
    """PushCube with one fault."""

    fault: str = ""

    def robot(self):
        robot = super().robot()
        if self.fault != "action scale":
            return robot
        arm = JointControl(ARM, action_range=(-0.11, 0.11), delta=True)
        return replace(robot, control_modes={"pd_joint_delta_pos": (arm, robot.control_modes["pd_joint_delta_pos"][1])})

    def actors(self):
        table, floor, cube, goal = super().actors()
        changes = {"cube size": {"half_size": (0.03, 0.03, 0.02)}, "cube mass": {"density": 1e7}}.get(self.fault, {})
        return table, floor, replace(cube, shapes=(replace(cube.shapes[0], **changes),)), goal

    def reset(self, world, rng):
        super().reset(world, rng)
        if self.fault in ("shifted range", "independent goal"):
            spot = torch.nn.functional.pad(rng.uniform(2, -0.1, 0.1), (0, 1))
            if self.fault == "shifted range":
                spot += world.constant(0.0, 0.02, 0.0)
                world.actor("cube").set_pose(spot + world.constant(0.0, 0.0, 0.02))
            world.actor("goal_region").set_pose(spot + world.constant(0.2, 0.0, 1e-3), (0.5**0.5, 0.0, 0.5**0.5, 0.0))

    def evaluate(self, world):
        solved = super().evaluate(world)["success"]
        return {"success": solved & (world.actor("cube").p[:, 0] > 0.15) if self.fault == "success rule" else solved}

    def observe(self, world, info):
        return {"tcp_pose": world.robot.tcp.pose + (2e-4 if self.fault == "observation" else 0.0)}

    def reward_terms(self, world, action, info):
        terms = super().reward_terms(world, action, info)
        return terms | {"reach": 1.01 * terms["reach"]} if self.fault == "reward" else terms


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ("", None),
        ("observation", "largest observation error"),
        ("reward", "largest reward error"),
        ("success rule", "differing success flags"),
        ("shifted range", "p-value of agreement"),
        ("independent goal", "p-value of agreement"),
        ("action scale", "largest joint error"),
        ("cube size", "IoU of cube"),
        ("cube mass", "median drift"),
    ],
)
def test_each_check_catches_its_fault(trained_run, make_env, monkeypatch, fault, caught_by):
    """The intact task stands in for ManiSkill."""
    monkeypatch.setitem(TASKS, "Broken-v0", Broken)

    def pair(**arguments):
        return make_env("Broken-v0", fault=fault, **arguments), make_env(**arguments)

    broken, intact = pair(num_envs=40, obs_mode="state_dict")
    episodes = play(intact, load_policy(trained_run / "final_ckpt.pt"), seed=0)
    results = [
        *checks.same_state([(episodes, broken)]),
        *checks.reset_distribution(*pair(num_envs=1000, obs_mode="state_dict"), 2000),
        *checks.free_space(broken, intact, rounds=1),
        *checks.pushes(broken, intact, intact.task),
        *checks.same_camera(*pair(num_envs=2, obs_mode="rgb+depth+segmentation"), episodes),
    ]
    failed = [check.name for check in results if not check.passed]
    assert any(caught_by in name for name in failed) if fault else failed == []


def test_transfer_fails_for_a_loss_and_for_a_useless_policy(trained_run):
    with make("PushCube-v1", num_envs=20) as env:
        good = [play(env, load_policy(trained_run / "final_ckpt.pt"), seed=0)]
        idle = [play(env, lambda _: torch.zeros(20, 8), seed=0)]
    verdicts = [
        all(check.passed for check in checks.transfer(*pair)) for pair in ((good, good), (good, idle), (idle, idle))
    ]
    assert verdicts == [True, False, False]


def test_bench_times_maniskill_as_the_peer(vulkan, tmp_path):
    cli.main(["bench", "--num_envs=4", "--steps=2", f"--json={tmp_path / 'bench.json'}"])
    rows = {row["what"]: row for row in json.loads((tmp_path / "bench.json").read_text())["stepping"]}
    for name in ("state", "rgb 128x128"):
        ratio = rows[name]["steps_per_second"] / rows[f"ManiSkill, {name}"]["steps_per_second"]
        assert rows[name]["times_ManiSkill"] == pytest.approx(ratio)
