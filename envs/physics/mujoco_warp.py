"""The GPU backend: MuJoCo Warp, in captured graphs. It runs on Warp's CPU device too, which is how it is tested."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.physics import warp_kernels
from manibench.envs.physics.base import Fault, Physics
from manibench.envs.physics.force_limits import RaisedDrives
from manibench.envs.physics.guards import Travel
from manibench.envs.physics.spins import Spins
from manibench.envs.utils.errors import UsageError, say_once
from manibench.envs.utils.kernel_cache import COMPILING_NOTICE
from manibench.envs.utils.warp_runtime import WARP_NEEDS, describe_gpu, launch_graph, start_warp, using

_DERIVED_FIELDS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "actuator_acc0", "geom_rbound", "geom_aabb")
_SILENT_SECONDS = 30


class MujocoWarp(Physics):
    def __init__(
        self,
        spec: mujoco.MjSpec,
        num_envs: int,
        substeps: int,
        device: torch.device,
        nconmax: int,
        njmax: int,
        per_env: Sequence[str] = (),
        deterministic: bool = False,
    ) -> None:
        """Each env has room for `njmax` constraint rows, and all share room for `nconmax` contacts times their number.

        `deterministic` orders contacts, rows and sums the same way in every run, which rules out the fastest solver.
        """
        start_warp()
        if device.type == "cuda" and describe_gpu(device) is None:
            raise UsageError(
                f"Warp cannot use {device}: it needs {WARP_NEEDS}. Use sim_backend 'auto' or 'mujoco_cpu'."
            )
        import mujoco_warp as mjw  # Importing it starts Warp, so it must follow our quiet start.

        self._device = device
        self.model = spec.compile()
        batched = ["actuator_forcerange", "geom_gap", *per_env, *(_DERIVED_FIELDS if per_env else ())]
        with using(device), wp.ScopedDevice(wp.device_from_torch(device)), _explaining_a_long_wait(device):
            try:
                m = mjw.put_model(self.model, batch_sizes=dict.fromkeys(batched, num_envs))
            except NotImplementedError as error:
                raise UsageError(f"MuJoCo Warp cannot run this scene: {error} Use sim_backend 'mujoco_cpu'.") from error
            # Its default collider for boxes is not C MuJoCo's, and a grasped cube ends up elsewhere.
            m.opt.disableflags |= mjw.DisableBit.NATIVECCD
            m.opt.warn_overflow = 0  # Overflows are read as flags, not printed by every thread.
            if deterministic:
                m.opt.deterministic = int(mjw.DeterminismType.ALL)
            d = mjw.make_data(self.model, nworld=num_envs, nconmax=nconmax, njmax=njmax)
            self._stages = stages = _Stages(mjw, self.model, m, d, substeps)  # The graphs point into its arrays.
            work = [stages.advance, stages.read_step, stages.update_poses, stages.clear, stages.remember, stages.undo]
            work.append(stages.limit_drives)
            if per_env:
                work.append(stages.update_constants)
            self._graphs = {stage.__name__: _captured(stage) for stage in work}
            mjw.reset_data(m, d)
            stages.faults.zero_()
            stages.forces.zero_()
            wp.synchronize_device()  # From here on, everything runs on torch's stream.

        self.qpos, self.qvel, self.ctrl, self.warmstart, self.mocap_pos, self.mocap_quat = (
            wp.to_torch(array) for array in (d.qpos, d.qvel, d.ctrl, d.qacc_warmstart, d.mocap_pos, d.mocap_quat)
        )
        self.act = wp.to_torch(d.act) if self.model.na else self.ctrl.new_empty(num_envs, 0)
        self.fields = {name: wp.to_torch(getattr(m, name)) for name in per_env}
        self.body_poses = wp.to_torch(stages.poses).view(num_envs, self.model.nbody, 7)
        self.contact_forces = wp.to_torch(stages.forces).view(num_envs, self.model.nsensor, 3)
        self.faults = wp.to_torch(stages.faults)
        self._selected = wp.to_torch(stages.selected)

    def limit_drives(self) -> None:
        self._launch("limit_drives")

    def advance(self) -> None:
        self._launch("advance")

    def step(self) -> None:
        self.advance()
        self._launch("read_step")

    def remember(self) -> None:
        self._launch("remember")

    def undo_failures(self) -> None:
        self._launch("undo")

    def clear(self, mask: Tensor) -> None:
        self._selected.copy_(mask)
        self._launch("clear")

    def update_poses(self, mask: Tensor) -> None:
        self._launch("update_poses")

    def update_constants(self, mask: Tensor) -> None:
        self._launch("update_constants")

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # Warp would free memory that torch's stream is still using.
        with using(self._device):
            vars(self).clear()

    def _launch(self, stage: str) -> None:
        launch_graph(self._graphs[stage], self._device)


class _Stages:
    """The work of each graph, on Warp's current device, and the arrays that we keep beside MuJoCo Warp's."""

    def __init__(self, mjw: Any, compiled: mujoco.MjModel, model: Any, data: Any, substeps: int) -> None:
        self._mjw = mjw
        self._model = model
        self._data = data
        self._substeps = substeps
        self._spins = _as_arguments(warp_kernels.slow_spins, Spins.of(compiled, substeps))
        self._drives = _as_arguments(warp_kernels.limit_drives, RaisedDrives.of(compiled))
        travel = Travel.of(compiled)
        self._travel = travel and _as_arguments(warp_kernels.set_gaps, travel)
        self.selected = wp.zeros(data.nworld, dtype=wp.bool)
        self.faults = wp.zeros(data.nworld, dtype=wp.int32)
        self.poses = wp.zeros((data.nworld, 7 * model.nbody), dtype=wp.float32)
        self.forces = wp.zeros((data.nworld, 3 * model.nsensor), dtype=wp.float32)
        changing = (data.qpos, data.qvel, data.ctrl, data.act, data.qacc_warmstart, self.poses, self.forces)
        self._saved_and_live = [(wp.clone(array), array) for array in changing if array.size]
        flags = mjw.OverflowType
        meanings = [
            (flags.BADQACC, Fault.DIVERGED),
            (flags.NEFC | flags.NJMAX_NNZ, Fault.CONSTRAINTS_FULL),
            (flags.BROADPHASE | flags.NARROWPHASE | flags.CCD, Fault.CONTACTS_FULL),
            (flags.CONTACT_MATCH, Fault.SENSOR_FULL),
        ]
        self._meanings: Any = wp.array([(int(bits), int(fault)) for bits, fault in meanings], dtype=wp.vec2i)

    def limit_drives(self) -> None:
        data = self._data
        state = [data.ctrl, data.qpos, data.qvel, data.qacc_warmstart]
        size = (data.nworld, len(self._drives[0]))
        wp.launch(warp_kernels.limit_drives, size, [*self._drives, *state, self._model.actuator_forcerange])

    def advance(self) -> None:
        data = self._data
        if self._travel:
            state = [data.ctrl, data.qpos, data.qvel]
            wp.launch(warp_kernels.set_gaps, data.nworld, [*self._travel, *state, self._model.geom_gap])
        for _ in range(self._substeps):
            self._mjw.step(self._model, self._data)

    def read_step(self) -> None:
        data = self._data
        wp.launch(warp_kernels.flag_faults, data.nworld, [self._meanings, data.qvel, data.overflow, self.faults])
        wp.launch(warp_kernels.slow_spins, (data.nworld, len(self._spins[0])), [*self._spins, data.qvel])
        wp.launch(warp_kernels.sum_contact_forces, self.forces.shape, [data.sensordata, self.forces])
        self.update_poses()

    def update_poses(self) -> None:
        data = self._data
        self._mjw.kinematics(self._model, data)
        wp.launch(warp_kernels.join_poses, data.xpos.shape, [data.xpos, data.xquat, self.poses])

    def clear(self) -> None:
        self._mjw.reset_data(self._model, self._data, self.selected)
        wp.launch(warp_kernels.clear_rows, self.forces.shape, [self.selected, self.forces])

    def remember(self) -> None:
        for saved, live in self._saved_and_live:
            wp.copy(saved, live)

    def undo(self) -> None:
        for saved, live in self._saved_and_live:
            wp.launch(warp_kernels.restore_failed_rows, live.shape, [self.faults, saved, live])

    def update_constants(self) -> None:
        self._mjw.set_const(self._model, self._data, restore=False)


def _as_arguments(kernel: Any, constants: object) -> list[Any]:
    """A dataclass's numbers and NumPy arrays, as the kernel's first parameters, which have the same names."""
    types = kernel.func.__annotations__
    return [
        wp.array(value, dtype=types[name].dtype) if isinstance(value, np.ndarray) else value
        for name, value in vars(constants).items()
    ]


@contextlib.contextmanager
def _explaining_a_long_wait(device: torch.device) -> Iterator[None]:
    """Compiling for a GPU is silent and looks like a hang. Warp cannot say beforehand whether it will have to."""
    timer = threading.Timer(_SILENT_SECONDS, say_once, [f"This scene is new to MuJoCo Warp. {COMPILING_NOTICE}"])
    if device.type == "cuda":
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _captured(work: Callable[[], None]) -> Any:
    """Capture happens on Warp's own stream, as CUDA does not allow it on the default one."""
    work()  # Compiles the kernels, which a capture must not do.
    with wp.ScopedCapture() as capture:
        work()
    return capture.graph
