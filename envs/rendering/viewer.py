"""Shows one env in MuJoCo's own viewer, which needs the `viewer` extra and a display."""

import importlib
import os
import sys
import threading
from collections.abc import Mapping

import mujoco
import numpy as np
from torch import Tensor

from manibench.envs.rendering.parts import shape_parts
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Capsule, Ground, Scene
from manibench.envs.utils.errors import UsageError

_EDGE_LENGTH = 0.004


class Viewer:
    """The window has a model of its own, in which every body is a marker that we move. So it shows any backend."""

    def __init__(self, scene: Scene, camera: Camera | None) -> None:
        check_display()
        self._model, self._boxes = _display_model(scene)
        self._data = mujoco.MjData(self._model)
        launch = importlib.import_module("mujoco.viewer").launch_passive
        threads = set(threading.enumerate())
        try:
            self._window = launch(self._model, self._data, show_left_ui=False, show_right_ui=False)
        except RuntimeError as error:  # On macOS it explains that the script must be run with `mjpython`.
            raise UsageError(f"MuJoCo's viewer did not start: {error}") from error
        self._threads = set(threading.enumerate()) - threads
        if camera is not None and camera.mount is None:
            view, forward = self._window.cam, camera.pose.matrix()[:3, 0]
            view.distance = 1.3 * float(np.linalg.norm(camera.pose.p))
            view.lookat = camera.pose.p + forward * view.distance / 1.3
            view.azimuth, view.elevation = np.degrees([np.arctan2(forward[1], forward[0]), np.arcsin(forward[2])])

    @property
    def closed(self) -> bool:
        """Whether the user has closed the window."""
        return not self._window.is_running()

    def show(self, poses: Tensor, looks: Mapping[str, Tensor]) -> None:
        """One env's `body_poses` [nbody, 7] and looks."""
        with self._window.lock():
            self._data.mocap_pos, self._data.mocap_quat = np.split(poses[1:].cpu().numpy(), [3], axis=1)
            if self._boxes:
                self._resize(looks["boxes"].cpu().numpy())
            mujoco.mj_forward(self._model, self._data)
        self._window.sync()

    def close(self) -> None:
        self._window.close()
        for thread in self._threads:  # If Python exits while the window's thread is still drawing, it crashes.
            thread.join(10)

    def _resize(self, boxes: np.ndarray) -> None:
        model, geoms, sizes = self._model, self._boxes, boxes[:, 3:6].copy()
        capsules = model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_CAPSULE
        sizes[capsules, 1] = sizes[capsules, 2] - sizes[capsules, 0]
        model.geom_pos[geoms], model.geom_size[geoms] = boxes[:, :3], sizes
        if boxes.shape[1] > 6:
            model.geom_quat[geoms] = boxes[:, 6:]


def check_display() -> None:
    """Without a display, GLFW would end the whole process."""
    try:
        importlib.import_module("mujoco.viewer")
    except ImportError as error:
        raise UsageError(f"A window needs MuJoCo's viewer: pip install 'mujoco==4.2.*' ({error}).") from error
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UsageError("There is no display for a window. Use render_mode 'rgb_array', or `manibench view --video`.")


def _display_model(scene: Scene) -> tuple[mujoco.MjModel, list[int]]:
    """And the geoms that stand for the resizable boxes."""
    spec, boxes = mujoco.MjSpec(), list[str]()
    spec.modelname = "manibench"
    spec.default.geom.contype = spec.default.geom.conaffinity = 0
    spec.visual.headlight.ambient = (0.35, 0.35, 0.35)
    spec.worldbody.add_light(pos=(0, 0, 3), dir=(0, 0, -1), diffuse=(0.4, 0.4, 0.4), castshadow=False)
    for name, source in zip(scene.body_names, scene.bodies, strict=True):
        body = spec.worldbody.add_body(name=name, mocap=True)
        for shape in source.shapes:
            if source.resizable:
                kind = mujoco.mjtGeom.mjGEOM_CAPSULE if isinstance(shape, Capsule) else mujoco.mjtGeom.mjGEOM_BOX
                # Off its body's frame, or MuJoCo would ignore a later change of its pose.
                box = body.add_geom(name=f"box {len(boxes)}", type=kind, size=(1, 1, 1), pos=(1, 0, 0))
                box.quat = (0, 1, 0, 0) if scene.turns_shapes else (1, 0, 0, 0)
                box.rgba = (*np.power(shape.color, 1 / 2.2), float(shape.visible))
                boxes.append(box.name)
            elif isinstance(shape, Ground):
                body.add_geom(
                    type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), pos=shape.pose.p, rgba=(0.4, 0.42, 0.46, 1)
                )
            elif shape.visible:
                for part in shape_parts(shape, _EDGE_LENGTH):
                    color = part.color ** (1 / 2.2) if part.texture is None else part.texture.mean(axis=(0, 1)) / 255
                    mesh = spec.add_mesh(name=str(len(spec.meshes)), inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
                    mesh.uservert, mesh.userface = part.vertices.ravel(), part.faces.ravel()
                    body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=mesh.name, rgba=(*color, 1))
    model = spec.compile()
    model.stat.extent = 2.0
    return model, [model.geom(name).id for name in boxes]
