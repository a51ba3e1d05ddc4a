"""Follows a task's script, in any control mode."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress
from manibench.envs.utils import poses
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.machine import one_torch_thread
from manibench.envs.world.euler_actions import ContinuousAngles
from manibench.envs.world.robot import RobotView

_LEAD_SECONDS = 0.127
"""ManiSkill's drives cover about 0.05 / 0.127 of the way to their targets in one step."""
_GAIN = 1.6
"""How far past a near goal the drives aim."""
_LONGEST_TURN, _LONGEST_ARM_STEP, _LONGEST_GRIPPER_STEP = 0.25, 0.1, 0.2
_METRES_PER_RADIAN = 0.1


class Expert:
    """`Expert(env)()` is the next action [num_envs, size] of the task's scripted solution. Call it once a step.

    It reads the simulator's state and changes nothing. An env whose clock is at zero starts the script again.
    """

    def __init__(self, env: gymnasium.Env | gymnasium.vector.VectorEnv) -> None:
        base: Any = env.unwrapped
        if not isinstance(base, TaskEnv):
            raise UsageError(f"Scripted experts need a MuJoCo backend, and this env is on {base.sim_backend}.")
        if not base.task.has_expert():
            raise UsageError(f"{type(base.task).__name__} has no scripted expert.")
        self._env, self.progress = base, Progress(base.num_envs, base.device)
        self._continuous = ContinuousAngles(base.simulation.controllers.values())

    @one_torch_thread()
    def __call__(self, observation: Any = None) -> Tensor:
        """It takes an observation only so that it can stand in for a policy."""
        env, progress = self._env, self.progress
        for counter in (progress.stage, progress.steps):
            counter.masked_fill_(env.elapsed_steps == 0, 0)
        script = [stage if isinstance(stage, tuple) else (stage,) for stage in env.task.expert(env.world, progress)]
        controllers = env.simulation.controllers.values()
        parts = zip(env.world.robots, zip(*script, strict=True), strict=True)
        plans = [_Plan(env, robot, moves) for robot, moves in parts]
        actions = [c.action_for(plan.drive_targets(progress.stage)) for c, plan in zip(controllers, plans, strict=True)]
        progress.steps += 1
        done = torch.stack([plan.done(progress) for plan in plans]).all(dim=0)
        following = [min(i + 1, len(script) - 1) if s[0].then is None else s[0].then for i, s in enumerate(script)]
        stage = torch.where(done, env.world.constant(*following).long()[progress.stage], progress.stage)
        progress.steps.masked_fill_(stage != progress.stage, 0)
        progress.stage = stage
        return self._continuous(torch.cat(actions, dim=1), env.elapsed_steps == 0)


def targets_towards(env: TaskEnv, robot: RobotView, move: Move) -> Tensor:
    """[num_envs, dof]: the drives' targets for the next step of one move."""
    return _Plan(env, robot, [move]).drive_targets(torch.zeros_like(env.elapsed_steps, dtype=torch.int64))


class _Plan:
    """One robot's moves, as tables that each env's stage indexes."""

    def __init__(self, env: TaskEnv, robot: RobotView, moves: Sequence[Move]) -> None:
        self._world, self._robot, self._moves = env.world, robot, moves
        self._envs, self._poses = env.indices(None), torch.stack([move.pose for move in moves])
        gripper = robot.description.gripper
        self._arm = env.world.columns(robot.joint_numbers(robot.chain.joint_names))
        self._gripper = env.world.columns(robot.joint_numbers(gripper.joints if gripper else ()))
        if not robot.can_turn:
            self._poses[:, :, 3:] = robot.tool.q

    def drive_targets(self, stage: Tensor) -> Tensor:
        robot, (way, turn) = self._robot, self._remaining(stage)
        angle = poses.angle_of(turn).clamp(min=1e-9)
        longest = _LEAD_SECONDS * self._column("speed", stage)
        share = (longest / way.norm(dim=1).clamp(min=1e-9)).clamp(max=_GAIN)
        half = (_GAIN * angle).clamp(max=_LONGEST_TURN)[:, None] / 2
        partial = torch.cat([half.cos(), half.sin() * torch.nn.functional.normalize(turn[:, 1:], eps=1e-12)], dim=1)
        aim = poses.join(robot.tool.p + share[:, None] * way, poses.multiply(partial, robot.tool.q))

        def limits(end: int) -> Tensor:
            return self._world.constant(*(j.limits[end] if j.limits else (-1e9, 1e9)[end] for j in robot.joints))

        targets, low, high = robot.qpos.clone(), limits(0), limits(1)
        arm, gripper = targets[:, self._arm], targets[:, self._gripper]
        solved = robot.chain.solve(arm, robot.in_root_frame(aim), nearest=True)
        step = solved.clamp(low[self._arm], high[self._arm]) - arm
        step *= _LONGEST_ARM_STEP / step.abs().amax(dim=1, keepdim=True).clamp(min=_LONGEST_ARM_STEP)
        grip = self._column("grip", stage)[:, None]
        fingers = torch.lerp(low[self._gripper], high[self._gripper], torch.where(grip == CLOSED, -0.25, grip))
        targets[:, self._arm] = arm + step
        targets[:, self._gripper] = fingers.clamp(gripper - _LONGEST_GRIPPER_STEP, gripper + _LONGEST_GRIPPER_STEP)
        return targets

    def done(self, progress: Progress) -> Tensor:
        way, turn = self._remaining(progress.stage)
        gap = torch.maximum(way.norm(dim=1), _METRES_PER_RADIAN * poses.angle_of(turn))
        ready = torch.stack([gap < move.within if move.until is None else move.until for move in self._moves])
        waited, tired = (progress.steps >= self._column(name, progress.stage) for name in ("wait", "patience"))
        return (ready[progress.stage, self._envs] & waited) | tired

    def _remaining(self, stage: Tensor) -> tuple[Tensor, Tensor]:
        goal, tool = self._poses[stage, self._envs], self._robot.tool
        return goal[:, :3] - tool.p, poses.multiply(goal[:, 3:], poses.conjugate(tool.q))

    def _column(self, name: str, stage: Tensor) -> Tensor:
        """That field of each env's move."""
        values = (getattr(move, name) for move in self._moves)
        tensors = (value if isinstance(value, Tensor) else self._world.constant(value) for value in values)
        return torch.stack([each.expand(len(stage)) for each in tensors])[stage, self._envs]
