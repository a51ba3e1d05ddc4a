"""Compares how a task moves: in free space, in contact, and under an expert or a policy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from manibench.cli.parity.check import Check, largest, largest_difference
from manibench.cli.parity.episodes import Episodes, object_places, play, replay
from manibench.envs import BatchedEnv
from manibench.envs.native.env import TaskEnv
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.robots import ROBOTS
from manibench.envs.utils.tensors import tree_map
from manibench.envs.world.robot import RobotView

_STEPS = 50
"""How long actions are replayed without feedback."""
_TOUCH = 0.5
"""Newtons. It is the least force that `is_grasping` counts."""


def free_space(ours: TaskEnv, theirs: BatchedEnv, rounds: int) -> Iterator[Check]:
    """Random actions, for as long as the robots stay clear of everything."""
    generator, errors = torch.Generator().manual_seed(0), []
    shape = (theirs.num_envs, spaces.flatdim(theirs.single_action_space))
    for seed in range(rounds):
        there = play(theirs, lambda _: torch.rand(shape, generator=generator) * 2 - 1, seed=1000 + seed, steps=_STEPS)
        here, clear = replay(ours, there.actions, there.states[0]), torch.ones(ours.num_envs, dtype=torch.bool)
        for states in zip(here.states[1:], there.states[1:], strict=True):
            clear &= _is_clear(ours, states[0]) & _is_clear(ours, states[1])
            errors += (_joints(states[0]) - _joints(states[1])).abs().amax(dim=1)[clear].tolist()
    yield Check("random actions: steps in free space", len(errors), at_least=10)
    yield Check("random actions: largest joint error (rad)", largest(errors), at_most=0.02)


def control_mode(ours: TaskEnv, theirs: BatchedEnv, steps: int = 3) -> Iterator[Check]:
    """Each number of the action in turn, at half its range in both directions, for a few steps. Each env is single."""
    (controller,), robot = ours.simulation.controllers.values(), ours.world.robot
    theirs.reset(seed=0)
    start, joint_errors, tool_errors = theirs.get_state_dict(), [], []
    # Near the robot's own rest pose, which is clear of the table. At it, the sign of the tool's quaternion is open.
    rest = (
        [joint.rest for joint in ROBOTS[robot.name]().articulation.joints] if robot.name in ROBOTS else _inside(robot)
    )
    start["articulations"][robot.name][:, 13 : 13 + len(rest)] = torch.tensor(rest) - 0.01
    start.pop("controller", None)
    ours.set_state_dict(start)
    still = controller.action_for(robot.qpos)
    # Actions with a range are from -1 to 1. The others are radians or metres.
    sizes = torch.where(torch.from_numpy(controller.action_space.high) == 1, 0.5, 0.05)
    for offset in torch.cat([sizes.diag(), -sizes.diag()]):
        here, there = (replay(env, [still + offset] * steps, start) for env in (ours, theirs))
        for first, second in zip(here.observations, there.observations, strict=True):
            agents = [{k: v for k, v in obs["agent"].items() if k in ("qpos", "controller")} for obs in (first, second)]
            joint_errors.append(largest_difference(*agents))
            if "tcp_pose" in first["extra"]:
                tool_errors.append((first["extra"]["tcp_pose"] - second["extra"]["tcp_pose"])[0, :3].norm().item())
    name, same_space = ours.control_mode, ours.single_action_space == theirs.single_action_space
    yield Check(f"{name}: differing action spaces", int(not same_space), at_most=0)
    yield Check(f"{name}: largest error of joints and targets (rad)", largest(joint_errors), at_most=0.02)
    if tool_errors:
        yield Check(f"{name}: largest tool error (mm)", 1000 * largest(tool_errors), at_most=5)


def contact_forces(ours: BatchedEnv, there: Sequence[Episodes]) -> Iterator[Check]:
    """Take each of ManiSkill's steps here too, and compare the forces on the fingers."""
    pairs = []
    for episodes in there:
        for state, action, expected in zip(episodes.states, episodes.actions, episodes.states[1:], strict=False):
            ours.set_state_dict(state)
            ours.step(action)
            pairs.append(torch.stack([s["contacts"]["forces"].view(-1, 3) for s in (ours.get_state_dict(), expected)]))
    vectors = torch.cat(pairs, dim=1)
    forces = vectors.norm(dim=2)
    both, either = (forces >= _TOUCH).all(dim=0), (forces >= _TOUCH).any(dim=0)
    yield Check(
        "after a step: fingers that touch in both, of either (%)", 100 * (both.sum() / either.sum()).item(), at_least=90
    )
    ratio = (forces[0, both] / forces[1, both]).median().item()
    yield Check("after a step: median ratio of their forces", ratio, at_least=0.67, at_most=1.5)
    angle = torch.cosine_similarity(*vectors[:, both]).clamp(max=1).acos().rad2deg().median().item()
    yield Check("after a step: median angle between them (degrees)", angle, at_most=2)


def expert_drift(ours: BatchedEnv, there: Sequence[Episodes]) -> Iterator[Check]:
    """Replay here, without feedback, what the expert did in ManiSkill."""
    drifts = _drifts(ours, there)
    yield Check("expert's actions: objects moved", len(drifts), at_least=1)
    yield Check("expert's actions: median drift (mm)", drifts.median().item(), at_most=20)


def short_drift(ours: BatchedEnv, there: Sequence[Episodes]) -> Iterator[Check]:
    """A policy strikes an object again and again, so only a short replay can be held to a limit."""
    short = _drifts(ours, there, steps=2, least_motion=0.001)
    yield Check("policy's actions: objects moved", len(short), at_least=1)
    yield Check("policy's actions: median drift in 2 steps (mm)", short.median().item(), at_most=5)


def policy_drift(ours: BatchedEnv, theirs: BatchedEnv, there: Sequence[Episodes]) -> Iterator[Check]:
    """A whole episode's drift is chaotic in any engine, as ManiSkill's own shows."""
    yield from short_drift(ours, there)
    yield Check("policy's actions: median drift (mm)", _drifts(ours, there).median().item())
    yield Check(
        "policy's actions: ManiSkill's own, started 0.2 mm off", _drifts(theirs, there, nudge=2e-4).median().item()
    )


def transfer(who: str, here: Sequence[Episodes], there: Sequence[Episodes], most_lost: float) -> Iterator[Check]:
    """The expert or the policy in both simulators, from the same starts."""
    ours, theirs = (torch.cat([episodes.success_once for episodes in each]) for each in (here, there))
    # What fails everywhere would lose nothing.
    yield Check(f"{who}: success_once here (%)", 100 * int(ours.sum()) / len(ours), at_least=50)
    yield Check(f"{who}: success_once in ManiSkill (%)", 100 * int(theirs.sum()) / len(theirs))
    lost = 100 * int(ours.sum() - theirs.sum()) / len(ours)
    yield Check(f"{who}: points lost over {len(ours)} episodes", lost, at_most=most_lost)


def _joints(state: dict[str, Any]) -> Tensor:
    return torch.cat([rows[:, 13:].chunk(2, dim=1)[0] for rows in state["articulations"].values()], dim=1)


def _is_clear(ours: TaskEnv, state: dict[str, Any]) -> Tensor:
    """No robot is within 5 mm of anything but itself."""
    ours.set_state_dict(state)
    physics = ours.world.physics
    assert isinstance(physics, MujocoCpu)
    owners = [
        [{name.partition("/")[0] for name in pair} for pair, _ in physics.overlaps(env, 0.005)]
        for env in range(ours.num_envs)
    ]
    return torch.tensor(
        [not any(len(pair) > 1 and pair & state["articulations"].keys() for pair in each) for each in owners]
    )


def _inside(robot: RobotView) -> list[float]:
    """A hand's rest pose, moved away from its joints' limits."""
    ranges = [joint.limits or (-math.inf, math.inf) for joint in robot.joints]
    return [min(max(j.rest, low + 0.4), high - 0.4) for j, (low, high) in zip(robot.joints, ranges, strict=True)]


def _distances(first: dict[str, Any], second: dict[str, Any]) -> Tensor:
    """How far each object is from itself in the other state: [num_envs, objects]."""
    return (object_places(first) - object_places(second)).norm(dim=-1)


def _drifts(
    env: BatchedEnv, recorded: Sequence[Episodes], steps: int = _STEPS, least_motion: float = 0.01, nudge: float = 0.0
) -> Tensor:
    """Millimetres between where each moved object ended and where it ends in a replay that starts it `nudge` off."""
    drifts = []
    for episodes in recorded:
        for first in range(0, len(episodes.actions), steps):
            actions = episodes.actions[first : first + steps]
            start, end = tree_map(torch.clone, episodes.states[first]), episodes.states[first + len(actions)]
            moved = _distances(start, end) > least_motion
            for has_moved, state in zip(moved.T, start["actors"].values(), strict=False):
                state[has_moved, :2] += nudge * math.sqrt(0.5)
            drifts.append(1000 * _distances(replay(env, actions, start).states[-1], end)[moved])
    return torch.cat(drifts)
