"""Small experiments on contact: against PhysX where Vulkan is at hand, and against arithmetic everywhere."""

import math

import pytest
import torch

from helpers import edit_state
from manibench.cli.parity.episodes import play, replay
from manibench.envs import Expert, SimulationError
from manibench.envs.scene.description import Actor, Box, Pose
from manibench.envs.tasks import TASKS
from manibench.envs.utils import poses

HOLD_STILL = {"control_mode": "pd_ee_target_delta_pos", "num_threads": 1}
EXACT_START = {"robot_init_qpos_noise": 0.0}


@pytest.fixture
def engines(vulkan, make_env):
    return lambda env_id, **kwargs: [
        make_env(env_id, sim_backend=name, **HOLD_STILL | kwargs) for name in ("mujoco_cpu", "physx_cpu")
    ]


def same_in_both(envs, start, actions, actor):
    """The actor's last state in each engine."""
    actions = [torch.as_tensor(action).expand(envs[0].num_envs, -1) for action in actions]
    shared = {key: start[key] for key in ("actors", "articulations")}
    return [
        replay(env, actions, state).states[-1]["actors"][actor]
        for env, state in zip(envs, (start, shared), strict=True)
    ]


def lift_off_centre(env, offsets):
    """A start, and actions that take the peg this far from its centre and lift it."""
    tool = env.world.robot.tcp.p[0]
    edit_state(env, "peg", slice(0, 2), [[tool[0] - offset, tool[1]] for offset in offsets])
    down = (0.025 - tool[2].item()) / 2
    actions = [[0, 0, down, 1]] * 20 + [[0, 0, 0, 1]] * 8 + [[0, 0, 0, -0.6]] * 6 + [[0, 0, 0.1, -0.6]] * 30
    return env.get_state_dict(), actions + [[0, 0, 0, -0.6]] * 10


def tilt(state):
    return poses.rotate(state[:, 3:7], torch.tensor([1.0, 0.0, 0.0]))[:, 2].asin().rad2deg()


def test_a_bar_gripped_off_centre_pivots_as_far_as_in_physx(engines):
    envs = engines("LiftPegUpright-v1", num_envs=3, **EXACT_START)
    ours, theirs = map(tilt, same_in_both(envs, *lift_off_centre(envs[0], [0.0, 0.04, 0.1]), "peg"))
    assert theirs[2] > 40
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5)


def test_a_bar_pivots_until_the_grip_can_hold_it_and_then_does_not_creep(make_env):
    """Two fingers squeeze with 23.5 N at a friction of 0.68, on corners 13.7 mm from the pivot with the patch."""
    env = make_env("LiftPegUpright-v1", num_envs=2, **HOLD_STILL, **EXACT_START)
    start, actions = lift_off_centre(env, [0.05, 0.1])
    states = replay(env, [torch.tensor([action] * 2) for action in actions + actions[-1:] * 100], start).states
    lifted, later = (tilt(states[step]["actors"]["peg"]) for step in (len(actions), -1))
    at_rest = math.degrees(math.acos(2 * 23.5 * 0.68 * 0.0137 / (0.6 * 9.81 * 0.1)))
    assert lifted[0].abs() < 1
    assert at_rest < lifted[1] < at_rest + 15  # It swings on a little.
    assert (later - lifted).abs().max() < 1.5  # In five seconds.


def test_a_box_slides_and_spins_as_far_as_in_physx(engines):
    envs = engines("PushCube-v1", num_envs=3)
    edit_state(
        envs[0], "cube", [0, 1, 8, 12], [[0.2, 0.2, speed, spin] for speed, spin in ((0.5, 0), (0, 12), (0.5, 12))]
    )
    ours, theirs = same_in_both(envs, envs[0].get_state_dict(), [[0, 0, 0, 0.0]] * 10, "cube")
    assert theirs[0, 1] > 0.24
    assert poses.yaw_of(theirs[:, 3:7])[1] > 0.15
    torch.testing.assert_close(ours[:, :3], theirs[:, :3], rtol=0, atol=0.004)
    torch.testing.assert_close(poses.yaw_of(ours[:, 3:7]), poses.yaw_of(theirs[:, 3:7]), rtol=0.25, atol=0.02)


def test_a_centred_peg_enters_and_one_beyond_the_clearance_stops_at_the_edge_as_in_physx(engines):
    """It slides along the table, towards a hole that is sunk to its height and has 3 mm to spare on each side.

    In between the engines differ: at this speed PhysX stops a peg that is 1 mm off.
    """
    ours, theirs = envs = engines("PegInsertionSide-v1", reconfiguration_freq=0)
    theirs.reset(seed=3, options={"reconfigure": True})
    start = theirs.get_state_dict()
    start["task"] = ours.task.variables_in_maniskill(start, [3])
    length, radius, _ = start["task"]["peg_half_sizes"][0].tolist()
    _, hole_y, hole_z = start["task"]["box_hole_offsets"][0].tolist()
    peg, box = start["actors"]["peg"][0], start["actors"]["box_with_hole"][0]
    peg[:8] = torch.tensor([0, 0.4, radius, 1, 0, 0, 0, 0.6])
    for aside, slides in ((0.0, 0.058), (0.004, 0.01), (-0.004, 0.01)):
        box[:7] = torch.tensor([2 * length + 0.01, 0.4 + aside - hole_y, radius - hole_z, 1, 0, 0, 0])
        ends = same_in_both(envs, start, [[0, 0, 0, 1.0]] * 8, "peg")
        assert [end[0, 0].item() for end in ends] == pytest.approx([slides, slides], abs=0.004)


def test_a_rolling_ball_slows_by_physxs_angular_damping(make_env):
    """Its spin holds 2/7 of its momentum about the contact."""
    env = make_env("RollBall-v1")
    edit_state(env, "ball", [0, 1, 8, 10], [0.3, 0.5, -0.4, 0.4 / 0.035])
    for _ in range(60):
        env.step(None)
    speed = -env.world.actor("ball").linear_velocity[0, 1].item()
    assert speed == pytest.approx(0.4 * math.exp(-0.05 * 3 * 2 / 7), abs=1e-3)


@pytest.mark.parametrize(("env_id", "actor"), [("PlugCharger-v1", "charger"), ("PullCubeTool-v1", "l_shape_tool")])
def test_a_tumble_keeps_its_energy_but_for_physxs_damping(make_env, env_id, actor):
    """Left to the Euler integrator, it reaches the limit of 100 rad/s within these two seconds."""
    env = make_env(env_id)
    edit_state(env, actor, [2, 10, 11, 12], [50.0, 12.0, 12.0, 12.0])
    physics = env.world.physics
    body = physics.model.body(actor)

    def energy():
        spin = physics.qvel[0, body.dofadr[0] + 3 : body.dofadr[0] + 6]
        return (torch.tensor(body.inertia) * poses.rotate(poses.conjugate(torch.tensor(body.iquat)), spin) ** 2).sum()

    before = energy()
    for _ in range(40):
        env.step(None)
    assert energy() / before == pytest.approx(math.exp(-2 * 0.05 * 2), rel=0.05)


def test_a_blocked_joint_presses_with_its_nominal_limit(make_env):
    """The shoulder's target is far below the table. With its raised limit it would press with 250 N m."""
    env = make_env("PickCube-v1", control_mode="pd_joint_pos", **EXACT_START)
    edit_state(env, "cube", 1, 0.3)
    action = env.world.robot.qpos[:, :8].clone()
    action[:, 1] = 1.7
    forces = env.world.physics._batch.bind("actuator_force")
    for _ in range(30):
        env.step(action)
    assert forces[0, 1] == pytest.approx(100, abs=2)


def test_fingers_that_close_while_they_brush_the_table_do_not_hop(make_env):
    env = make_env("PickCube-v1", **HOLD_STILL, **EXACT_START)
    edit_state(env, "cube", 1, 0.3)
    tool = env.world.robot.tcp
    for action in [[0, 0, (0.0085 - tool.p[0, 2].item()) / 2, 1]] * 20 + [[0, 0, 0, 1]] * 15:
        env.step(torch.tensor(action))
    assert any(
        "table-workspace" in pair and "panda/panda_leftfinger" in pair for pair, _ in env.world.physics.overlaps(0)
    )
    before = tool.p[0, 2].item()
    for _ in range(4):
        env.step(torch.tensor([0, 0, 0, -1.0]))
        assert abs(tool.p[0, 2].item() - before) < 3e-4


def test_a_full_arena_is_not_called_a_divergence(make_env, monkeypatch):
    heap = tuple(
        Actor(f"box{i}", (Box((0.02, 0.02, 0.02)),), pose=Pose((0.2, 0.2 + 0.002 * i, 0.02))) for i in range(22)
    )
    actors = TASKS["PushCube-v1"]().actors()
    monkeypatch.setattr(TASKS["PushCube-v1"], "actors", lambda _: actors + heap)
    with pytest.raises(SimulationError, match=r"env 0: its contacts did not fit .* raise sim_config's arena_mb\.$"):
        make_env(sim_config={"arena_mb": 1}).step(None)
    make_env(sim_config={"arena_mb": 32}).step(None)


KINDS_OF_CONTROL = (
    "pd_joint_delta_pos",
    "pd_joint_pos",
    "pd_joint_target_delta_pos",
    "pd_joint_vel",
    "pd_ee_delta_pose",
    "pd_ee_target_delta_pose",
)
QUICK = (("PlugCharger-v1", "pd_ee_delta_pose"), ("PickCubeSO100-v1", "pd_joint_target_delta_pos"))


@pytest.mark.parametrize(
    ("env_id", "control_mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) in QUICK else pytest.mark.slow)
        for name, task in TASKS.items()
        for mode in KINDS_OF_CONTROL
        if task.has_expert() and mode in task().robots()[0].control_modes
    ],
)
def test_pressing_and_saturated_actions_break_nothing(make_env, env_id, control_mode):
    env = make_env(env_id, num_envs=12, num_threads=1, control_mode=control_mode)
    speeds, deepest = abuse(env, seed=0)
    assert deepest < 0.015
    limit = 11.2 if control_mode == "pd_joint_pos" else 5  # There the arm is a bat, in PhysX too.
    fastest, second = speeds.topk(2).values
    assert second < limit  # Which rare env passes it depends on the processor. The next test holds all to it.
    if env_id != "PlugCharger-v1":  # That one is the next test's expected failure.
        assert fastest < 2 * limit


@pytest.mark.slow
@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="About one pinched charger in a hundred still shoots out."
)
def test_no_pinched_object_passes_5_metres_a_second(make_env):
    env = make_env("PlugCharger-v1", num_envs=1024, control_mode="pd_joint_target_delta_pos")
    play(env, Expert(env), seed=0, steps=20)
    generator, charger = torch.Generator().manual_seed(0), env.world.actor("charger")
    for _ in range(4):
        action = torch.where(torch.rand(env.num_envs, 8, generator=generator) < 0.5, -1.0, 1.0)
        action[:, 1], action[:, 7] = 1, -1  # The shoulder goes down, and the fingers close.
        for _ in range(10):
            env.step(action)
            assert speeds_of(charger).max() < 5


def speeds_of(body):
    """While it is over the table, and leaving out how fast it falls."""
    velocity = body.linear_velocity.clamp(min=torch.tensor([-math.inf, -math.inf, 0.0]))
    return velocity.norm(dim=1) * (body.p[:, 2] > -0.02)


def near_the_hole(env, is_near):
    """Put each env in the expert's first state in which `is_near(info)`, and return which got there."""
    env.reset(seed=0)
    expert, start, has_arrived = Expert(env), env.get_state(), torch.zeros(env.num_envs, dtype=torch.bool)
    for _ in range(100):
        arrives = is_near(env.step(expert())[4]) & ~has_arrived
        start[arrives] = env.get_state()[arrives]
        has_arrived |= arrives
    env.set_state(start)
    assert has_arrived.sum() > env.num_envs // 2
    return has_arrived


def rammed_home(env, direction):
    action = torch.cat([direction, torch.tensor([0, 0, 0, -1.0]).expand(env.num_envs, 4)], dim=1)
    return torch.stack([env.step(action)[4]["success"] for _ in range(15)]).any(dim=0)


def test_a_charger_that_is_off_its_slots_cannot_be_rammed_in(make_env):
    """It is 2 mm off, with 0.5 mm to spare. PhysX stops it at the socket's face."""
    env = make_env("PlugCharger-v1", num_envs=24, control_mode="pd_ee_delta_pose")
    has_arrived = near_the_hole(env, lambda info: info["obj_to_goal_dist"] < 0.024)  # The prongs are 8 mm outside.
    socket = env.world.actor("receptacle")
    edit_state(env, "receptacle", 2, socket.p[:, 2] + 0.002)
    assert not (rammed_home(env, -poses.rotate(socket.q, torch.tensor([1.0, 0.0, 0.0]))) & has_arrived).any()


@pytest.mark.slow
@pytest.mark.parametrize("offset", [-0.004, 0.004])
def test_a_peg_that_is_off_its_hole_cannot_be_rammed_in(make_env, offset):
    """It has 3 mm to spare."""
    env = make_env("PegInsertionSide-v1", num_envs=24, control_mode="pd_ee_delta_pose")

    def is_at_the_mouth(info):
        head = info["peg_head_pos_at_hole"]
        outside = -head[:, 0] - env.world.variable("peg_half_sizes")[:, 0]
        return (head[:, 1:].abs().amax(dim=1) < 0.004) & (outside > 0.002) & (outside < 0.025)

    has_arrived, box = near_the_hole(env, is_at_the_mouth), env.world.actor("box_with_hole")
    edit_state(env, "box_with_hole", 2, box.p[:, 2] + env.evaluate()["peg_head_pos_at_hole"][:, 2] + offset)
    assert not (rammed_home(env, poses.rotate(box.q, torch.tensor([1.0, 0.0, 0.0]))) & has_arrived).any()


def abuse(env, seed):
    """Reach for an object; then half the envs ram it into the table, and the others hold the ends of their ranges.

    Returns each env's fastest object, and the greatest depth of a link in the table after any step.
    """
    generator, world = torch.Generator().manual_seed(seed), env.world
    play(env, Expert(env), seed=seed, steps=20)
    loose = [world.actor(actor.name) for actor in world.scene.actors if actor.kind == "dynamic"]
    controllers = env.simulation.controllers.values()
    low, high = (
        torch.cat([torch.tensor(getattr(c.action_space, end)) for c in controllers]) for end in ("low", "high")
    )
    fastest, deepest = torch.zeros(env.num_envs), 0.0
    for step in range(40):
        corner = torch.where(torch.rand(env.num_envs, len(low), generator=generator) < 0.5, low, high)
        if step % 20 == 0:
            held = corner
        rams = []
        for robot, controller in zip(world.robots, controllers, strict=True):
            below = poses.join(loose[0].p - torch.tensor([0, 0, 0.1]), robot.tool.q)
            arm = robot.chain.solve(robot.qpos[:, : robot.arm_dof], robot.in_root_frame(below), nearest=True)
            rams.append(controller.action_for(torch.cat([arm, robot.qpos[:, robot.arm_dof :]], dim=1)))
        shaken = torch.where(torch.rand(corner.shape, generator=generator) < 0.25, corner, torch.cat(rams, dim=1))
        env.step(torch.where(torch.arange(env.num_envs)[:, None] % 2 == 0, shaken.clamp(low, high), held))
        fastest = torch.stack([fastest, *map(speeds_of, loose)]).amax(dim=0)
        is_low = torch.stack([robot.tool.p[:, 2] < 0.1 for robot in world.robots]).any(dim=0)
        for index in is_low.nonzero()[:, 0].tolist():
            for pair, depth in world.physics.overlaps(index):
                if "table-workspace" in pair and any("/" in name for name in pair):
                    deepest = max(deepest, depth)
    return fastest, deepest


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="MuJoCo shoots it out at over twice the speed.")
def test_a_ball_that_the_hand_wedges_against_the_table_leaves_as_fast_as_in_physx(engines):
    """PPO finds this stroke with `--lasting_success`."""
    envs = engines("RollBall-v1", num_envs=5, control_mode="pd_joint_delta_pos")
    edit_state(envs[0], "ball", [0, 1], [[-0.189 + 0.002 * shift, 0.635] for shift in range(-2, 3)])
    start = envs[0].get_state_dict()
    start["articulations"]["panda"][:, 13:22] = torch.tensor([-0.08, 0.37, -0.28, -2.53, -0.06, 2.21, 0.42, 0.03, 0.03])
    stroke = [[0.6, 1, 1, 1, 0.3, 1, 0.9, -1]] * 4 + [[0.0] * 8] * 8
    ours, theirs = (end[:, 7:9].norm(dim=1).median().item() for end in same_in_both(envs, start, stroke, "ball"))
    assert ours == pytest.approx(theirs, rel=0.25)
