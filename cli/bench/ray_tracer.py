"""Our rasterizer against MuJoCo Warp's ray tracer, on the same triangles, poses and camera."""

import math
from typing import Any, cast

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.cli.bench.timing import Stopwatch, random_actions
from manibench.envs import make
from manibench.envs.core.backend import Backend
from manibench.envs.native.env import TaskEnv
from manibench.envs.rendering.geometry import scene_parts
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Pose, Scene
from manibench.envs.utils.warp_runtime import start_warp

_TASK = "PushCube-v1"


def measure_renderers(backend: Backend, num_envs: int, steps: int) -> list[dict[str, Any]]:
    """Colour and depth. On a CPU each has one thread, as Warp has no more. The ray tracer is spared the textures."""
    watch, errors = Stopwatch(backend.device), []
    place: dict[str, Any] = {"sim_backend": backend.name, "device": backend.device, "num_threads": 1}
    with make(_TASK, num_envs=num_envs, obs_mode="rgb+depth", **place) as made:
        env = cast(TaskEnv, made)
        (camera,) = env.task.sensors
        with wp.ScopedDevice(wp.device_from_torch(env.device)):
            tracer = RayTracer(env.world.scene, camera, num_envs)
            tracer.draw(env.world.physics.body_poses)  # Compiles its kernels.
            for action in random_actions(env, steps):
                env.step(action)
                with watch.timing("ours", num_envs):
                    ours = env.get_obs()["sensor_data"][camera.name]["depth"].flatten(1)
                with watch.timing("theirs", num_envs):
                    theirs = tracer.draw(env.world.physics.body_poses)
                errors.append((ours - 1000 * theirs).abs() < 5)
    rates = {"manibench": watch.rate("ours"), "MuJoCo Warp": watch.rate("theirs")}
    agreement = torch.cat(errors).float().mean().item()
    return [
        {
            "renderer": name,
            "frames_per_second": rate,
            "ratio": rate / rates["MuJoCo Warp"],
            "depths_within_5_mm_of_the_other": agreement,
        }
        for name, rate in rates.items()
    ]


class RayTracer:
    def __init__(self, scene: Scene, camera: Camera, num_envs: int) -> None:
        start_warp()
        import mujoco_warp as mjw

        self._mjw, model = mjw, _visual_model(scene, camera)
        self._model, self._data = mjw.put_model(model), mjw.make_data(model, nworld=num_envs)
        self._context = mjw.create_render_context(
            model, num_envs, (camera.width, camera.height), render_rgb=True, render_depth=True, use_textures=False
        )

    def draw(self, poses: Tensor) -> Tensor:
        """From `body_poses`, the depths [num_envs, pixels] in metres."""
        mjw, model, data = self._mjw, self._model, self._data
        wp.to_torch(data.mocap_pos).copy_(poses[:, 1:, :3])
        wp.to_torch(data.mocap_quat).copy_(poses[:, 1:, 3:])
        if poses.is_cuda:
            torch.cuda.synchronize(poses.device)
        mjw.kinematics(model, data)
        mjw.camlight(model, data)
        mjw.refit_bvh(model, data, self._context)
        mjw.render(model, data, self._context)
        wp.synchronize_device()
        return wp.to_torch(self._context.depth_data)


def _visual_model(scene: Scene, camera: Camera) -> mujoco.MjModel:
    """Each body floats freely, with the meshes that our rasterizer would draw."""
    spec = mujoco.MjSpec()
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1.0, camera.near, camera.far
    bodies = [spec.worldbody.add_body(mocap=True, explicitinertial=True) for _ in scene.bodies]
    for index, part in enumerate(scene_parts(scene, camera, unchanging=False)[1]):
        mesh = spec.add_mesh(name=str(index), uservert=part.vertices.ravel(), userface=part.faces.ravel())
        mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        geom = bodies[part.body - 1].add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=mesh.name)
        geom.contype, geom.conaffinity, geom.rgba = 0, 0, np.append(part.color, 1)
    rotation = camera.parameters()["cam2world_gl"][:3, :3]
    turn = Pose.from_matrix(camera.pose.p, rotation).q
    spec.worldbody.add_camera(pos=camera.pose.p, quat=turn, fovy=math.degrees(camera.vertical_fov))
    return spec.compile()
