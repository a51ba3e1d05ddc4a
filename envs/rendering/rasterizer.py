"""Draws a camera's images for a batch of envs, on a pool of threads."""

import contextlib
import queue
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering import kernels, stages
from manibench.envs.rendering.camera import Camera
from manibench.envs.rendering.geometry import Part, edge_length_for, pack, scene_parts
from manibench.envs.scene import Scene
from manibench.envs.warp_runtime import start_warp

_FORMATS: dict[str, tuple[type, int]] = {"rgb": (np.uint8, 3), "depth": (np.int16, 1), "segmentation": (np.int16, 1)}

_PIXELS_PER_JOB = 32 * 128 * 128
"""A job's images are filled with the backdrop and then drawn on, so they should fit in the CPU's cache."""


class Rasterizer:
    """One fixed camera. What never moves is drawn once, into a backdrop that every image starts from."""

    def __init__(self, scene: Scene, camera: Camera, poses: Tensor, *, antialias: bool, num_threads: int) -> None:
        """`poses` is any env's `body_poses` [1, nbody, 7]. Anti-aliasing takes 2 x 2 samples, and gives only rgb."""
        start_warp()
        self._size, self._antialias = (camera.height, camera.width), antialias
        self._lens = lens = _lens(camera, 2 if antialias else 1)
        static, moving = scene_parts(scene, edge_length_for(camera.focal_length))

        fine = {kind: np.zeros((1, lens.height, lens.width, n), dtype) for kind, (dtype, n) in _FORMATS.items()}
        nothing, self._backdrop = kernels.Backdrop(), kernels.Backdrop()
        nothing.keys, self._backdrop.keys = (_array(np.zeros(lens.height * lens.width, np.int64)) for _ in range(2))
        geometry, first_env = _geometry(static), _array(np.zeros(1, np.int32))
        inputs = [geometry, lens, nothing, _array(poses.numpy()), first_env, False, self._backdrop.keys]
        wp.launch(kernels.draw_envs, 1, [*inputs, _scratch(geometry, lens), _images(fine)], device="cpu")
        self._backdrop.colors = _array(fine["rgb"].reshape(-1, 3), stages.vec3ub)
        self._blank = {kind: image[0] for kind, image in fine.items()}
        if antialias:
            total = sum(fine["rgb"][0, y::2, x::2].astype(np.uint16) for y, x in np.ndindex(2, 2))
            self._blank = {"rgb": np.asarray((total + 2) // 4, np.uint8)}

        self._geometry = _geometry(moving)
        self._scratches = [_scratch(self._geometry, lens) for _ in range(num_threads)]

    def draw(
        self,
        poses: Tensor,
        kinds: Collection[str],
        pool: ThreadPoolExecutor,
        changed: Tensor | None = None,
        previous: dict[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """New images [len(poses), height, width, channels]. Envs outside the mask `changed` copy `previous`."""
        # NumPy asks the kernel for huge pages, which makes fresh memory several times cheaper than torch's.
        images = {kind: np.empty((len(poses), *self._blank[kind].shape), self._blank[kind].dtype) for kind in kinds}
        shared, outputs = (
            [self._geometry, self._lens, self._backdrop, _array(poses.contiguous().numpy())],
            _images(images),
        )
        per_job = max(1, min(_PIXELS_PER_JOB // (self._size[0] * self._size[1]), len(poses) // len(self._scratches)))
        jobs: queue.SimpleQueue[slice] = queue.SimpleQueue()
        for start in range(0, len(poses), per_job):
            jobs.put(slice(start, min(start + per_job, len(poses))))

        def work(scratch: Any) -> None:
            with contextlib.suppress(queue.Empty):
                while rows := jobs.get_nowait():
                    envs = np.arange(rows.start, rows.stop, dtype=np.int32)
                    if changed is not None and previous is not None:
                        envs = envs[changed.numpy()[rows]]
                        for kind, image in images.items():
                            image[rows] = previous[kind].numpy()[rows]
                    if len(envs):
                        for kind, image in images.items():
                            image[envs] = self._blank[kind]
                        inputs = [*shared, _array(envs), self._antialias, None, scratch, outputs]
                        wp.launch(kernels.draw_envs, len(envs), inputs, device="cpu")

        helpers = [pool.submit(work, scratch) for scratch in self._scratches[1 : jobs.qsize()]]
        try:
            work(self._scratches[0])
        finally:
            for helper in helpers:
                helper.result()
        return {kind: torch.from_numpy(image) for kind, image in images.items()}


def _array(values: np.ndarray, dtype: Any = None) -> Any:
    return wp.array(values, dtype=dtype or wp.dtype_from_numpy(values.dtype), device="cpu", copy=False)


def _geometry(parts: list[Part]) -> Any:
    geometry = stages.Geometry()
    for name, values in pack(parts).items():
        setattr(geometry, name, _array(values, cast(Any, stages.Geometry).vars[name].type.dtype))
    return geometry


def _scratch(geometry: Any, lens: Any) -> Any:
    """Pages that no thread touches cost no memory."""
    scratch, faces, samples = kernels.Scratch(), len(geometry.faces), lens.height * lens.width
    scratch.points = _array(np.zeros((len(geometry.vertices), 4), np.float32), wp.vec4)
    scratch.visible = _array(np.zeros(faces, np.int32))
    scratch.shading = _array(np.zeros((faces, 3), np.float32), wp.vec3)
    scratch.keys = _array(np.zeros(samples, np.int64))
    scratch.covered = _array(np.zeros(samples + 1, np.int32))
    return scratch


def _images(arrays: dict[str, np.ndarray]) -> Any:
    images = kernels.Images()
    for kind, array in arrays.items():
        setattr(images, kind, _array(array, stages.vec3ub) if kind == "rgb" else _array(array[..., 0]))
    return images


def _lens(camera: Camera, samples_per_side: int) -> Any:
    parameters = camera.parameters()
    rotation, scale = parameters["extrinsic_cv"][:, :3], np.diag([samples_per_side, samples_per_side, 1])
    lens = stages.Lens()
    lens.projection = wp.mat33(scale @ parameters["intrinsic_cv"] @ rotation)
    lens.eye, lens.forward = wp.vec3(camera.pose.p), wp.vec3(rotation[2])
    lens.width, lens.height = camera.width * samples_per_side, camera.height * samples_per_side
    lens.inverse_near, lens.inverse_far = 1 / camera.near, 1 / camera.far
    return lens
