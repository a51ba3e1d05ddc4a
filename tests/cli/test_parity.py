"""Our tasks against ManiSkill's, and the checks against tasks that were broken on purpose."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from helpers import EVERY_TASK_SLOWLY, PICK_CUBE, decode, edit_state, run_python
from manibench import cli
from manibench.cli.parity import definition, dynamics, planner
from manibench.cli.parity.check import Check
from manibench.cli.parity.episodes import play, play_expert
from manibench.cli.parity.suite import FULL, Suite
from manibench.envs import make
from manibench.envs.robots.control_modes import JointControl
from manibench.envs.robots.panda import ARM
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.tabletop.push_cube import PushCube

KNOWN_FAILURES = {
    "PickCubeSO100-v1": (
        "PhysX does not converge on this light arm's grip.",
        "after a step: fingers that touch in both, of either (%)",
        "after a step: median ratio of their forces",
        "expert's actions: median drift (mm)",
    ),
    "PushT-v1": (
        "In PhysX the block jams and tips under the rod.",
        "expert's actions: median drift (mm)",
        "expert: points lost over 2 episodes",
    ),
}
"""For each task, the reason and the checks that it explains. docs/parity.md has more."""
DELICATE_TASKS = ("LiftPegUpright-v1", "PegInsertionSide-v1", "PlugCharger-v1")
"""Their planner's episodes depend most on the contact model. Planning all ten tasks' would take minutes more."""


def parity(tmp_path, env_id, *arguments):
    """The names of all the checks, and those that failed. It runs in a process of its own, as ManiSkill is inside."""
    file = tmp_path / "parity.json"
    process = run_python("-m", "manibench.cli", "parity", "--quick", f"--json={file}", *arguments)
    assert file.read_text(), process.stderr
    checks = json.loads(file.read_text())["tasks"][env_id]
    failed = {check["name"]: check["measured"] for check in checks if not check["passed"]}
    assert process.returncode == bool(failed)
    return {check["name"] for check in checks}, failed


def is_first_with_its_robot(env_id):
    robots = {name: [robot.uid for robot in task().robots()] for name, task in sorted(TASKS.items())}
    return len(robots[env_id]) == 1 and env_id == next(name for name in robots if robots[name] == robots[env_id])


@pytest.mark.parametrize("env_id", EVERY_TASK_SLOWLY)
def test_the_task_and_its_robots_control_modes_are_maniskills(vulkan, request, tmp_path, env_id):
    with_modes, with_planner = is_first_with_its_robot(env_id), env_id in DELICATE_TASKS
    flags = f"--{'' if with_modes else 'no_'}control_modes", f"--{'' if with_planner else 'no_'}planner"
    names, failed = parity(tmp_path, env_id, env_id, *flags)
    if env_id == "PegInsertionSide-v1":
        assert {"hand_camera: IoU of peg", "after a step: median ratio of their forces"} <= names
    assert any(name.startswith("planner") for name in names) == with_planner
    robot = TASKS[env_id]().robots()[0]
    compared = {name.partition(":")[0] for name in names} & robot.control_modes.keys()
    only_ours = {"pd_ee_delta_pos", "pd_ee_delta_pose"} if robot.uid == "so100" else set()
    assert compared == (robot.control_modes.keys() - only_ours if with_modes else set())
    if with_modes and robot.uid == "panda":
        assert len(compared) == 11

    if env_id.startswith("TriFinger"):  # The next test judges it, on the episodes that it takes to show.
        failed.pop("random actions: largest joint error (rad)", None)
    reason, *known = KNOWN_FAILURES.get(env_id, [None])
    assert {name: measured for name, measured in failed.items() if name not in known} == {}
    if reason:  # Only from here on, so that it excuses no other check.
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    assert failed == {}


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="Joints that start at their limits leave them differently."
)
def test_the_trifingers_joints_follow_maniskills(vulkan):
    with Suite("TriFingerRotateCubeLevel0-v1", FULL)._pair(FULL.envs) as pair:
        assert [check for check in dynamics.free_space(*pair, FULL.random_rounds) if not check.passed] == []


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="A ball that is let go rolls on too fast to be at rest.")
def test_the_planners_episodes_of_place_sphere_succeed_here(vulkan):
    planned, replayed = planner.planner_checks("PlaceSphere-v1", 30)
    if not planned.passed:
        pytest.fail(f"The planner gave too few episodes: {planned}")
    assert replayed.passed


def test_with_no_task_named_every_task_and_each_robots_modes_are_compared(tmp_path, monkeypatch):
    monkeypatch.setattr("manibench.cli.parity.run_probe", lambda _: ("ok", ""))
    monkeypatch.setattr(Suite, "run", lambda *_: [Check("task", 0.0)])
    monkeypatch.setattr(Suite, "planner", lambda _: [])
    monkeypatch.setattr(Suite, "control_modes", lambda _: [Check("modes", 0.0)])
    cli.main(["parity", f"--json={tmp_path / 'parity.json'}"])
    results = json.loads((tmp_path / "parity.json").read_text())["tasks"]
    assert results.keys() == {name for name, task in TASKS.items() if task.__module__.startswith("manibench.")}
    assert [len(checks) == 2 for checks in results.values()] == [is_first_with_its_robot(name) for name in results]


def test_a_grasping_policy_transfers(vulkan, tmp_path):
    """With a stored policy: a new one would differ with the CPU, and so would the verdict.

    Train it again whenever the physics changes.
    """
    flags = f"--checkpoint={PICK_CUBE}", f"--video={tmp_path}", "--no_control_modes", "--no_planner"
    names, failed = parity(tmp_path, "PickCube-v1", *flags)
    assert "transfer: points lost over 100 episodes" in names
    assert failed == {}
    assert decode(tmp_path / "PickCube-v1.mp4")[0].shape[1:] == (512, 1024, 3)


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
        changes = {
            "cube size": {"half_size": (0.03, 0.03, 0.02)},
            "cube mass": {"density": 1e7},
            "cube colour": {"color": (0.1, 0.2, 0.63)},
        }.get(self.fault, {})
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
        if self.fault == "info":
            return {"success": solved, "spare": solved}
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
        ("info", "largest info error"),
        ("observation", "largest observation error"),
        ("reward", "largest reward error"),
        ("success rule", "differing success flags"),
        ("shifted range", "p-value of agreement"),
        ("independent goal", "p-value of agreement"),
        ("action scale", "largest joint error"),
        ("cube size", "IoU of cube"),
        ("cube mass", "median drift"),
        ("cube colour", "colour error of cube"),
    ],
)
@pytest.mark.slow
def test_each_check_catches_its_fault(make_env, monkeypatch, fault, caught_by):
    """The intact task stands in for ManiSkill."""
    monkeypatch.setitem(TASKS, "Broken-v0", Broken)

    def pair(**arguments):
        return make_env("Broken-v0", fault=fault, **arguments), make_env(**arguments)

    broken, intact = pair(num_envs=8, obs_mode="state_dict")
    episodes = play_expert(intact, intact, seed=0)
    results = [
        *definition.same_state([episodes], broken),
        *definition.reset_distribution(*pair(num_envs=1000, obs_mode="state_dict"), 2000),
        *dynamics.free_space(broken, intact, rounds=1),
        *dynamics.expert_drift(broken, [episodes]),
        *definition.same_camera(*pair(num_envs=8, obs_mode="rgb+depth+segmentation"), episodes.states[::12]),
    ]
    failed = [check.name for check in results if not check.passed]
    assert any(caught_by in name for name in failed) if fault else failed == []


def test_the_planners_check_catches_actions_that_fail_here_and_episodes_that_are_missing(tmp_path, monkeypatch):
    cli.main(["demos", "PushCube-v1", "--count=3", f"--output={(path := tmp_path / 'planned.h5')}"])
    assert [check.passed for check in planner.replay_checks(path, 3)] == [True, True]
    assert [check.passed for check in planner.replay_checks(path, 4)] == [False, True]
    heavy = Broken(fault="cube mass").actors()
    monkeypatch.setattr(PushCube, "actors", lambda _: heavy)
    assert [check.passed for check in planner.replay_checks(path, 3)] == [True, False]


def test_transfer_fails_for_a_loss_and_for_a_useless_policy():
    with make("PushCube-v1", num_envs=20) as env:
        good = [play_expert(env, env, seed=0)]
        idle = [play(env, lambda _: torch.zeros(20, 8), seed=0)]
    verdicts = [
        all(check.passed for check in dynamics.transfer("it", *pair, 5))
        for pair in ((good, good), (good, idle), (idle, idle))
    ]
    assert verdicts == [True, False, False]


def test_the_checks_of_controllers_and_forces_catch_their_faults(make_env, monkeypatch):
    intact = make_env("PickCube-v1", obs_mode="state_dict", control_mode="pd_ee_delta_pose")
    recorded = play_expert(intact, intact, seed=0)
    assert all(check.passed for check in dynamics.contact_forces(intact, [recorded]))
    for state in recorded.states:
        state["contacts"]["forces"] *= 3
    assert not all(check.passed for check in dynamics.contact_forces(intact, [recorded]))

    turned = make_env("PickCube-v1", obs_mode="state_dict", control_mode="pd_ee_delta_pose")
    assert all(check.passed for check in dynamics.control_mode(turned, intact))
    monkeypatch.setattr(
        turned, "step", lambda action, step=turned.step: step(action * torch.tensor([1, 1, 1, 1, -1, 1, 1]))
    )
    assert not all(check.passed for check in dynamics.control_mode(turned, intact))


def test_bench_times_maniskill_as_the_peer(vulkan, tmp_path):
    cli.main(["bench", "--num_envs=4", "--steps=2", f"--json={tmp_path / 'bench.json'}"])
    rows = {row["what"]: row for row in json.loads((tmp_path / "bench.json").read_text())["stepping"]}
    for name in ("state", "rgb 128x128"):
        ratio = rows[name]["steps_per_second"] / rows[f"ManiSkill, {name}"]["steps_per_second"]
        assert rows[name]["times_ManiSkill"] == pytest.approx(ratio)
