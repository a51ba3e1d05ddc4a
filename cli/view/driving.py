"""Episodes in which the user drives the robots from the page. Those that succeed are saved as demonstrations."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.cli.view.episodes import Episodes
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs.native.env import TaskEnv
from manibench.envs.native.expert import targets_towards
from manibench.envs.robots.control_modes import ToolControl
from manibench.envs.tasks.scripting.script import Move
from manibench.envs.viewer.viewer import Viewer
from manibench.envs.world.robot import RobotView
from manibench.wrappers import RecordEpisode

TIME_LIMIT = 6000
"""In steps. A person needs far longer than the task allows."""
_TOOL_SPEED = 0.4
"""Metres a second."""
_LONGEST_JOINT_STEP = 0.1
_AT_REST = 1e-4
"""No number of any body's pose changes by more than this in a step."""
_STEPS_TO_SETTLE = 5


class DrivenEpisodes(Episodes):
    """Time stands still while nothing moves, so a demonstration does not hold the user's pauses."""

    most_steps = None

    def __init__(self, env: TaskEnv, viewer: Viewer, output: Path) -> None:
        self._env, self._capture = env, viewer.capture
        self._drivers = [_Driver(env, robot, viewer) for robot in env.world.robots]
        self._solid = [1 + number for number, body in enumerate(env.world.scene.bodies) if body.shapes]
        """The bodies whose motion keeps time running. A task may shake a camera's mount at every step."""
        self._action()  # It raises under a control mode that cannot follow joint positions.
        self._recorder = RecordEpisode(
            env,
            output.parent,
            save_trajectory=True,
            trajectory_name=output.stem,
            save_video=False,
            source_type="teleoperation",
            source_desc="Driven by hand in manibench's viewer",
            successes_only=True,
        )
        self._path = Path(str(self._recorder.trajectory_path))
        self._saved = self._steps_at_rest = 0
        self.caption = f"Drive the robot. Each success is saved to {self._path}"

    @property
    def is_waiting(self) -> bool:
        return self._steps_at_rest >= _STEPS_TO_SETTLE and not any(driver.has_new_goal for driver in self._drivers)

    def play(self, number: int) -> Iterator[Any]:
        self._recorder.reset(seed=number)
        for driver in self._drivers:
            driver.reset()
        self._steps_at_rest, is_over = _STEPS_TO_SETTLE, False
        yield (moment := self._capture())
        while not is_over:
            was_commanded, before = any(driver.has_new_goal for driver in self._drivers), moment
            _, _, terminated, truncated, info = self._recorder.step(self._action())
            moment, is_over = self._capture(), bool(terminated | truncated)
            has_moved = (moment.poses - before.poses)[:, self._solid].abs().max() > _AT_REST
            self._steps_at_rest = 0 if was_commanded or has_moved or is_over else self._steps_at_rest + 1
            for driver in self._drivers:
                driver.follow_robot()
            if info["success"]:
                self._save(moment.steps[0])
            elif is_over:
                print(f"Seed {number} {'failed' if terminated else 'ran out of time'}, and is not saved.", flush=True)
            yield moment

    def close(self) -> None:
        self._recorder.close()
        with TrajectoryFile(self._path) as file:
            is_empty = not file.episodes
        if is_empty:
            for path in (self._path, self._path.with_suffix(".json")):
                path.unlink()
            print("No episode succeeded, so nothing is saved.")

    def _save(self, steps: int) -> None:
        self._recorder.flush_trajectory()
        self._saved += 1
        self.caption = f"Saved demonstration {self._saved} to {self._path}"
        print(f"{self.caption} ({steps} steps)", flush=True)

    def _action(self) -> Tensor:
        pairs = zip(self._env.simulation.controllers.values(), self._drivers, strict=True)
        return torch.cat([controller.action_for(driver.targets()) for controller, driver in pairs], dim=1)


class _Driver:
    """One robot's handle and sliders. The arm follows whichever was touched last, and the other follows the arm."""

    def __init__(self, env: TaskEnv, robot: RobotView, viewer: Viewer) -> None:
        self._env, self._robot = env, robot
        description, gui, controls = robot.description, viewer.server.gui, viewer.controls
        self._handle: Any = None
        self._grip: Any = None
        self._sliders: dict[int, Any] = {}
        self._by_tool = any(isinstance(part, ToolControl) for part in description.control_modes[env.control_mode])
        if description.tcp_link is not None:
            self._handle = viewer.server.scene.add_transform_controls(
                f"/handles/{env.world.robots.index(robot)}",
                0.16,
                depth_test=False,
                disable_rotations=not robot.can_turn,
            )
            controls.on_change(self._handle, self._move_tool)
        with gui.add_folder(robot.name, order=1e9 + env.world.robots.index(robot)):
            fingers: Sequence[str] = ()
            if description.tcp_link is not None and description.gripper is not None:
                fingers, marks = description.gripper.joints, ((0.0, "closed"), (1.0, "open"))
                self._grip = gui.add_slider("gripper", 0.0, 1.0, 0.05, 1.0, marks=marks)
                controls.on_change(self._grip, self._move_gripper)
            for number, joint in enumerate(robot.joints):
                if joint.drive is not None and joint.mimics is None and joint.name not in fingers:
                    low, high = joint.limits or (-2 * torch.pi, 2 * torch.pi)
                    slider = gui.add_slider(joint.name, low, high, 0.001, low, marks=(), disabled=self._by_tool)
                    controls.on_change(slider, functools.partial(self._move_joint, number))
                    self._sliders[number] = slider
        self.reset()

    def reset(self) -> None:
        """Stay where the robot is."""
        robot = self._robot
        self.has_new_goal = False
        self._joint_goals = robot.qpos.clone()
        self._tool_goal = robot.tool.pose.clone() if self._by_tool else None
        if self._grip is not None and robot.description.gripper is not None:
            (finger,) = robot.joint_numbers(robot.description.gripper.joints[:1])
            low, high = robot.joints[finger].limits or (0.0, 1.0)
            self._grip.value = min(max((float(robot.qpos[0, finger]) - low) / (high - low), 0.0), 1.0)
        self._place_handle()
        self._place_sliders()

    def targets(self) -> Tensor:
        """[1, dof]: for the drives in the next step."""
        robot, self.has_new_goal = self._robot, False
        targets = robot.qpos.clone()
        if self._handle is not None:
            pose = robot.tool.pose if self._tool_goal is None else self._tool_goal
            move = Move(pose, grip=1.0 if self._grip is None else self._grip.value, speed=_TOOL_SPEED)
            targets = targets_towards(self._env, robot, move)
        if self._tool_goal is None:
            joints = list(self._sliders)
            way = (self._joint_goals - robot.qpos)[:, joints]
            share = _LONGEST_JOINT_STEP / way.abs().max().clamp(min=_LONGEST_JOINT_STEP)
            targets[:, joints] = robot.qpos[:, joints] + share * way
        return robot.with_ties(targets)

    def follow_robot(self) -> None:
        if self._tool_goal is None:
            self._place_handle()
        else:
            self._place_sliders()

    def _move_tool(self, pose: Sequence[float]) -> None:
        self._tool_goal, self.has_new_goal = self._joint_goals.new_tensor([pose]), True

    def _move_gripper(self, openness: float) -> None:
        self.has_new_goal = True

    def _move_joint(self, number: int, position: float) -> None:
        if self._tool_goal is not None:
            self._joint_goals, self._tool_goal = self._robot.qpos.clone(), None
        self._joint_goals[0, number], self.has_new_goal = position, True

    def _place_handle(self) -> None:
        if self._handle is not None:
            pose = self._robot.tool.pose[0].cpu().numpy()
            self._handle.position, self._handle.wxyz = pose[:3], pose[3:]

    def _place_sliders(self) -> None:
        for number, slider in self._sliders.items():
            slider.value = round(float(self._robot.qpos[0, number]), 3)
