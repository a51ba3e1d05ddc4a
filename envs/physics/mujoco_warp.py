"""The GPU backend: MuJoCo Warp, in captured graphs. It runs on Warp's CPU device too, which is how it is tested."""

from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import torch
import warp as wp
from torch import Tensor

from manibench.envs.physics.base import Fault, Physics
from manibench.envs.physics.model import CONTACT_SLOTS
from manibench.envs.utils.warp_runtime import start_warp, torch_stream

_DERIVED_FIELDS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "actuator_acc0", "geom_rbound", "geom_aabb")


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
    ) -> None:
        """`nconmax` and `njmax` are the contacts and constraint rows that each env has room for."""
        start_warp()
        import mujoco_warp as mjw  # Importing it starts Warp, so it must follow our quiet start.

        self._device, self.model = device, spec.compile()
        batched = [*per_env, *(_DERIVED_FIELDS if per_env else ())]
        with wp.ScopedDevice(wp.device_from_torch(device)):
            m = mjw.put_model(self.model, batch_sizes=dict.fromkeys(batched, num_envs))
            # Its default collider for boxes is not C MuJoCo's, and a grasped cube ends up elsewhere.
            m.opt.disableflags |= mjw.DisableBit.NATIVECCD
            m.opt.warn_overflow = 0  # Overflows are read as flags, not printed by every thread.
            d = mjw.make_data(self.model, nworld=num_envs, nconmax=nconmax, njmax=njmax)
            selected = wp.zeros(num_envs, dtype=wp.bool)

            def step() -> None:
                for _ in range(substeps):
                    mjw.step(m, d)

            self._step_graph = _captured(step)
            self._clear_graph = _captured(lambda: mjw.reset_data(m, d, selected))
            self._poses_graph = _captured(lambda: mjw.kinematics(m, d))
            self._constants_graph = _captured(lambda: mjw.set_const(m, d, restore=False)) if per_env else None
            self._memory = m, d  # The graphs point into them.
            mjw.reset_data(m, d)
            wp.synchronize_device()  # From here on, everything runs on torch's stream.

        self.qpos, self.qvel, self.ctrl, self.warmstart, self.mocap_pos, self.mocap_quat = (
            wp.to_torch(array) for array in (d.qpos, d.qvel, d.ctrl, d.qacc_warmstart, d.mocap_pos, d.mocap_quat)
        )
        self._xpos, self._xquat, self._overflow, self._selected = map(
            wp.to_torch, (d.xpos, d.xquat, d.overflow, selected)
        )
        self.body_poses = torch.zeros(num_envs, self.model.nbody, 7, dtype=torch.float32, device=device)
        self.fields = {name: wp.to_torch(getattr(m, name)) for name in per_env}
        self._sensors = wp.to_torch(d.sensordata).view(num_envs, self.model.nsensor, CONTACT_SLOTS, 6)
        self.contact_forces = torch.zeros(num_envs, self.model.nsensor, 3, dtype=torch.float32, device=device)
        self.faults = torch.zeros(num_envs, dtype=torch.int32, device=device)
        flags = mjw.OverflowType
        self._overflows = {
            Fault.DIVERGED: int(flags.BADQACC),
            Fault.CONSTRAINTS_FULL: int(flags.NEFC | flags.NJMAX_NNZ),
            Fault.CONTACTS_FULL: int(flags.BROADPHASE | flags.NARROWPHASE | flags.CCD | flags.CONTACT_MATCH),
        }

    def advance(self) -> None:
        self._launch(self._step_graph)

    def step(self) -> None:
        self.advance()
        for fault, bits in self._overflows.items():
            self.faults |= ((self._overflow & bits) != 0) * int(fault)
        self.faults |= ~(self.qvel.abs().amax(dim=1) < mujoco.mjMAXVAL) * int(Fault.DIVERGED)
        self._overflow.zero_()
        torch.sum(self._sensors[..., :1] * self._sensors[..., 3:], dim=2, out=self.contact_forces)
        self._refresh_poses()

    def clear(self, mask: Tensor) -> None:
        self._selected.copy_(mask)
        self.contact_forces.masked_fill_(mask[:, None, None], 0)
        self._launch(self._clear_graph)

    def update_poses(self, mask: Tensor) -> None:
        self._refresh_poses()

    def update_constants(self, mask: Tensor) -> None:
        self._launch(self._constants_graph)

    def close(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # Warp would free memory that torch's stream is still using.
        vars(self).clear()

    def _launch(self, graph: Any) -> None:
        wp.capture_launch(graph, stream=torch_stream(self._device))

    def _refresh_poses(self) -> None:
        self._launch(self._poses_graph)
        torch.cat([self._xpos, self._xquat], dim=2, out=self.body_poses)


def _captured(work: Callable[[], None]) -> Any:
    """Capture happens on Warp's own stream, as CUDA does not allow it on the default one."""
    work()  # Compiles the kernels, which a capture must not do.
    with wp.ScopedCapture() as capture:
        work()
    return capture.graph
