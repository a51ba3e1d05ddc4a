"""SO100GraspCube-v1. Its arguments are ManiSkill's."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs import tasks
from manibench.envs.tasks import (
    Actor,
    Appearance,
    Box,
    Camera,
    EpisodeRandom,
    GreenScreen,
    Mesh,
    Pose,
    Robot,
    RobotView,
    Terms,
    UsageError,
    World,
    poses,
)

_CAMERA: dict[str, Any] = {"fov": math.radians(52), "pos": (0.5, 0.3, 0.35), "target": (0.3, 0.0, 0.1)}
_RANDOMIZATION = {
    "initial_qpos_noise_scale": 0.02,
    "robot_color": None,
    "randomize_lighting": True,
    "max_camera_offset": (0.025, 0.025, 0.025),
    "camera_target_noise": 1e-3,
    "camera_view_rot_noise": 5e-3,
    "camera_fov_noise": math.radians(2),
    "cube_half_size_range": (0.011, 0.014),
    "cube_friction_mean": 0.3,
    "cube_friction_std": 0.05,
    "cube_friction_bounds": (0.1, 0.5),
    "randomize_cube_color": True,
}
_TABLE, _RED, _WHITE = "table-workspace", (1.0, 0.0, 0.0), (1.0, 1.0, 1.0)
_LINKS_TO_PAINT = 7


@tasks.register_task("SO100GraspCube-v1")
@dataclass(frozen=True, kw_only=True)
class SO100GraspCube(tasks.TabletopTask):
    """Grasp a small cube with the SO-100 arm and bring the arm back to rest, in a scene that varies as real ones do.

    Geometry, for each env: the cube is 2.2 to 2.8 cm wide, of any colour, with friction around 0.3. The ambient light's
    colour varies, and so does the camera's field of view, by up to 2 degrees.

    Reset: the cube lies within 10 cm of (0.3, 0.05) in x and y, at any yaw. At each step the camera jumps to a new
    place in a 2.5 cm box. Observations have no joint velocities.

    Success: the cube is grasped and 1 mm or more off the table, and the arm's targets are within 0.2 rad of rest.

    Reward, at most 3: up to 1 for reaching the cube, 1 for grasping it, and then up to 1 for nearing the rest pose.
    Touching the table with a jaw costs 2.
    """

    instruction = "Grasp the cube, lift it and bring the arm back to rest."
    version = 2
    max_episode_steps = 64
    max_reward = 3.0
    sensors = (Camera("base_camera", Pose(), 128, 128, _CAMERA["fov"], mount="camera_mount"),)
    render_cameras = (
        Camera("render_camera", tasks.look_at((0.5, 0.3, 0.35), (0.3, 0.0, 0.1)), 512, 512, math.radians(52)),
    )
    supported_robots = ("so100",)
    graspable = ("cube",)
    contact_pairs = ((_TABLE, "so100/Fixed_Jaw"), (_TABLE, "so100/Moving_Jaw"))
    variables: ClassVar = {
        "cube_half_sizes": 1,
        "cube_friction": 1,
        "cube_color": 3,
        "ambient_light": 3,
        "fov_change": 1,
        "link_colors": 3 * _LINKS_TO_PAINT,
    }
    nconmax, njmax = 128, 368

    robot_uids: str | Sequence[str] = "so100"
    greenscreen_overlay_path: str | None = None
    """A photograph for the sensor to show in place of all but the robot and the cube."""
    domain_randomization: bool = True
    domain_randomization_config: Mapping[str, Any] | None = None
    """Any keys of ManiSkill's `SO100GraspCubeDomainRandomizationConfig`. "random" paints each link, not each part."""
    base_camera_settings: Mapping[str, Any] | None = None
    """Any of `fov`, `pos` and `target`."""
    spawn_box_pos: tuple[float, float] = (0.3, 0.05)
    spawn_box_half_size: float = 0.1
    rest_tolerance: float = 0.2

    @functools.cached_property
    def _camera(self) -> dict[str, Any]:
        return tasks.check_like(_CAMERA, self.base_camera_settings or {}, "base_camera_settings")

    @functools.cached_property
    def _amounts(self) -> dict[str, Any]:
        """Without `domain_randomization`, ranges of no width."""
        amounts = tasks.check_like(
            _RANDOMIZATION, self.domain_randomization_config or {}, "domain_randomization_config"
        )
        if amounts["initial_qpos_noise_scale"] != _RANDOMIZATION["initial_qpos_noise_scale"]:
            raise UsageError("ManiSkill ignores initial_qpos_noise_scale. Here, set robot_init_qpos_noise.")
        if amounts["robot_color"] not in (None, "random"):
            amounts["robot_color"] = tasks.check_like(
                _WHITE, amounts["robot_color"], 'robot_color, if it is not "random",'
            )
        if self.domain_randomization:
            return amounts
        if amounts["robot_color"] == "random":
            raise UsageError('robot_color "random" needs domain_randomization.')
        noises = ("camera_target_noise", "camera_view_rot_noise", "camera_fov_noise", "cube_friction_std")
        return amounts | {
            **dict.fromkeys(noises, 0.0),
            **dict.fromkeys(("randomize_lighting", "randomize_cube_color"), False),
            "max_camera_offset": (0.0, 0.0, 0.0),
            "cube_half_size_range": (sum(amounts["cube_half_size_range"]) / 2,) * 2,
            "cube_friction_bounds": (0.0, math.inf),
        }

    def robot(self) -> Robot:
        robot, default = tasks.ROBOTS["so100"](), "pd_joint_target_delta_pos"
        arm = robot.articulation
        if (color := self._amounts["robot_color"]) is not None:
            paint: dict[str, Any] = {"painted": True, "color": _WHITE if color == "random" else color}
            shapes = [[replace(s, **paint) if isinstance(s, Mesh) else s for s in link.shapes] for link in arm.links]
            arm = replace(arm, links=tuple(replace(a, shapes=tuple(s)) for a, s in zip(arm.links, shapes, strict=True)))
        modes = {default: robot.control_modes[default], **robot.control_modes}
        return replace(robot, articulation=arm, control_modes=modes).placed(Pose.from_rpy(yaw=math.pi / 2))

    def actors(self) -> tuple[Actor, ...]:
        table, floor = tasks.table_and_floor()
        table = replace(table, pose=replace(table.pose, p=(0.617, 0.0, table.pose.p[2])))
        size = (self._amounts["cube_half_size_range"][1],) * 3
        cube = Actor("cube", (Box(size, color=_RED, density=200.0),), resizable=True, friction_varies=True)
        return table, floor, cube, Actor("camera_mount", (), "kinematic")

    def cameras(self) -> tuple[Camera, ...]:
        path = self.greenscreen_overlay_path
        changes: dict[str, Any] = {"fov": self._camera["fov"]} if "fov" in (self.base_camera_settings or {}) else {}
        if path is not None:
            changes["green_screen"] = GreenScreen(str(path), hides=(_TABLE, "ground"))
        if changes and not self._has_base_camera:
            raise UsageError("greenscreen_overlay_path and base_camera_settings need base_camera among the sensors.")
        return tuple(replace(each, **changes) if each.name == "base_camera" else each for each in self.sensors)

    @property
    def _has_base_camera(self) -> bool:
        return any(camera.name == "base_camera" for camera in self.sensors)

    def reconfigure(self, world: World, rng: EpisodeRandom) -> None:
        amounts = self._amounts
        friction = amounts["cube_friction_mean"] + rng.normal(1, amounts["cube_friction_std"])
        world.set_variable("cube_half_sizes", rng.uniform(1, *amounts["cube_half_size_range"]))
        world.set_variable("cube_friction", friction.clamp(*amounts["cube_friction_bounds"]))
        world.set_variable("fov_change", amounts["camera_fov_noise"] * rng.uniform(1, -1, 1))
        world.set_variable(
            "ambient_light", rng.uniform(3, *((0.2, 0.5) if amounts["randomize_lighting"] else (0.3, 0.3)))
        )
        world.set_variable("cube_color", rng.uniform(3) if amounts["randomize_cube_color"] else _RED)
        if amounts["robot_color"] == "random":
            world.set_variable("link_colors", rng.uniform(3 * _LINKS_TO_PAINT))

    def boxes(self, world: World) -> dict[str, Tensor]:
        return {"cube": (world.variable("cube_half_sizes") * world.constant(0, 0, 0, 1, 1, 1))[:, None]}

    def frictions(self, world: World) -> dict[str, Tensor]:
        return {"cube": world.variable("cube_friction")[:, 0]}

    def appearance(self, world: World) -> Appearance:
        colors = {"cube": world.variable("cube_color")}
        if self._amounts["robot_color"] == "random":
            links = [link for link in world.robot.description.articulation.links if link.shapes]
            for link, color in zip(links, world.variable("link_colors").split(3, dim=1), strict=True):
                colors[f"so100/{link.name}"] = color
        fovs = {"base_camera": world.variable("fov_change")[:, 0]} if self._has_base_camera else {}
        return Appearance(colors=colors, ambient_light=world.variable("ambient_light"), fovs=fovs)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        (x, y), far = self.spawn_box_pos, self.spawn_box_half_size
        spot = torch.cat([rng.in_box((x - far, y - far), (x + far, y + far)), world.variable("cube_half_sizes")], dim=1)
        world.actor("cube").set_pose(spot, rng.yaw())
        self.after_step(world, rng)

    def after_step(self, world: World, rng: EpisodeRandom) -> None:
        """Shake the camera."""
        amounts = self._amounts
        shift = world.constant(*amounts["max_camera_offset"]) * rng.uniform(3, -0.5, 0.5)
        eye = world.constant(*self._camera["pos"]) + shift
        target = world.constant(*self._camera["target"]) + rng.normal(3, amounts["camera_target_noise"])
        x, y, z = (target - eye).double().unbind(1)
        roll = rng.normal(1, amounts["camera_view_rot_noise"])[:, 0].double()
        none, pitch = torch.zeros_like(x), torch.atan2(-z, (x * x + y * y).sqrt())
        pitched, rolled = (poses.from_euler(torch.stack(each, 1)) for each in ((none, pitch, none), (roll, none, none)))
        turn = poses.multiply(poses.from_yaw(torch.atan2(y, x)), poses.multiply(pitched, rolled))
        world.actor("camera_mount").set_pose(eye, turn.float())

    def variables_in_maniskill(self, start: Mapping[str, Any], seeds: Sequence[int]) -> Terms:
        """The cube's height shows its size. Its friction, the colours and the field of view are the usual ones."""
        usual = {"cube_friction": (self._amounts["cube_friction_mean"],), "cube_color": _RED}
        usual |= {"ambient_light": (0.3,) * 3, "link_colors": _WHITE * _LINKS_TO_PAINT, "fov_change": (0.0,)}
        variables = {name: torch.tensor(row).expand(len(seeds), -1) for name, row in usual.items()}
        return variables | {"cube_half_sizes": start["actors"]["cube"][:, 2:3]}

    def evaluate(self, world: World) -> Terms:
        robot, cube = world.robot, world.actor("cube")
        grasped, from_rest = robot.is_grasping(cube), _targets_from_rest(world).norm(dim=1)
        lifted = cube.p[:, 2] >= world.variable("cube_half_sizes")[:, 0] + 1e-3
        first, second = (world.contact_force(jaw, world.actor(_TABLE)).norm(dim=1) >= 1e-2 for jaw in robot.fingers)
        return {
            "is_grasped": grasped,
            "reached_object": tasks.distance(cube.p, robot.tcp.p) < 0.03,
            "distance_to_rest_qpos": from_rest,
            "touching_table": first | second,
            "cube_lifted": lifted,
            "success": lifted & grasped & (from_rest < self.rest_tolerance),
        }

    def observe_robot(self, robot: RobotView, usual: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in usual.items() if name != "qvel"}

    def observe(self, world: World, info: Terms) -> Terms:
        return {"dist_to_rest_qpos": _targets_from_rest(world)}

    def observe_state(self, world: World, info: Terms) -> Terms:
        cube, tcp = world.actor("cube"), world.robot.tcp.p
        return {"is_grasped": info["is_grasped"], "obj_pose": cube.pose, "tcp_pos": tcp, "tcp_to_obj_pos": cube.p - tcp}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        return {
            "reach": tasks.nearness(tasks.distance(world.actor("cube").p, world.robot.tcp.p)),
            "grasp": info["is_grasped"].float(),
            "rest": torch.exp(-2 * info["distance_to_rest_qpos"].double()).float() * info["is_grasped"],
            "table": -2 * info["touching_table"].float(),
        }


def _targets_from_rest(world: World) -> Tensor:
    """[num_envs, 5], without the jaw."""
    return (world.robot.target_qpos - world.constant(*(joint.rest for joint in world.robot.joints)))[:, :-1]
