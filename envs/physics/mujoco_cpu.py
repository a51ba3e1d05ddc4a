"""The CPU backend: `mujoco.batch` on a thread pool. Results do not depend on the batch size or the thread count."""

from collections.abc import Sequence

import mujoco
import mujoco.batch
import numpy as np
import torch
from torch import Tensor

from manibench.envs.physics.base import RECOVERABLE, Fault, Physics
from manibench.envs.physics.force_limits import RaisedDrives
from manibench.envs.physics.guards import GUARD_PRIORITY, Travel
from manibench.envs.physics.model import CONTACT_SLOTS
from manibench.envs.physics.spins import Spins

_STAGE = mujoco.mjtStage
_ARENA_WARNINGS = [int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL)]


class MujocoCpu(Physics):
    def __init__(
        self, spec: mujoco.MjSpec, num_envs: int, substeps: int, num_threads: int, per_env: Sequence[str] = ()
    ) -> None:
        self._substeps, threads = substeps, min(num_threads, num_envs)
        self.model = _dynamics_model(spec)
        self._owners = {geom.name: geom.parent.name for geom in spec.geoms}  # `model` has merged some bodies.
        self._batch = mujoco.batch.Batch(self.model, num_envs, threads)
        self.fields = {name: torch.from_numpy(self._batch.expand(name)) for name in per_env}
        self.contact_forces = torch.zeros(num_envs, self.model.nsensor, 3, dtype=torch.float64, device="cpu")
        sensed = self._batch.bind("sensordata") if self.model.nsensor else np.empty(0)
        self._sensors = sensed.reshape(num_envs, self.model.nsensor, CONTACT_SLOTS, 6)
        # After a step MuJoCo's poses are one substep old, and its way to refresh them also detects collisions, which
        # costs a quarter of a control step. A second model with nothing to collide computes the poses instead.
        self._kinematics = mujoco.batch.Batch(_kinematics_model(spec), num_envs, threads)
        self._xpos, self._xquat = self._kinematics.bind("xpos"), self._kinematics.bind("xquat")
        self.qpos, self.qvel, self.ctrl, self.mocap_pos, self.mocap_quat = (
            torch.from_numpy(self._batch.bind(name)) for name in ("qpos", "qvel", "ctrl", "mocap_pos", "mocap_quat")
        )
        self.act = torch.from_numpy(self._batch.bind("act") if self.model.na else np.empty((num_envs, 0)))
        self.warmstart = torch.from_numpy(self._batch.bind("qacc_warmstart"))
        self.body_poses = torch.zeros(num_envs, self._xpos.shape[1], 7, dtype=torch.float32, device="cpu")
        self.faults = torch.zeros(num_envs, dtype=torch.int32, device="cpu")
        self._spins = Spins.of(self.model, substeps)
        self._drives, self._travel = RaisedDrives.of(self.model), Travel.of(self.model)
        if len(self._drives.actuators):
            self._force_ranges = self._batch.expand("actuator_forcerange")
        if self._travel:
            self._gaps, self._body_margins = self._batch.expand("geom_gap"), self._batch.expand("body_margin")
            self._guarded_bodies = np.unique(self.model.geom_bodyid[self._travel.guards])
            self._least_margin = np.delete(self.model.geom_margin + self.model.geom_gap, self._travel.guards).max()

    def limit_drives(self) -> None:
        if len(self._drives.actuators):
            state = (each.numpy() for each in (self.ctrl, self.qpos, self.qvel, self.warmstart))
            self._force_ranges[:, self._drives.actuators] = self._drives.force_ranges(*state)

    def _set_gaps(self, travel: Travel) -> None:
        gaps = travel.gaps(self.ctrl.numpy(), self.qpos.numpy(), self.qvel.numpy())
        self._gaps[:, travel.guards] = gaps[:, None]
        # MuJoCo looks for a body's contacts only this far out.
        self._body_margins[:, self._guarded_bodies] = np.maximum(gaps, self._least_margin)[:, None]

    def advance(self) -> None:
        if self._travel:
            self._set_gaps(self._travel)
        try:
            self._batch.step(nstep=self._substeps)
        except mujoco.batch.SimulationError as error:  # A full stack, or a matrix that is no longer positive.
            self.faults[error.ids] |= int(Fault.ARENA_FULL if "out of memory" in str(error) else Fault.DIVERGED)

    def step(self) -> None:
        self.advance()
        # MuJoCo resets a simulation that diverges, and says so only in its warning counters.
        if (warnings := self._batch.warning[..., 1]).any():
            self.faults[warnings[:, _ARENA_WARNINGS].any(axis=1)] |= int(Fault.ARENA_FULL)
            self.faults[np.delete(warnings, _ARENA_WARNINGS, axis=1).any(axis=1)] |= int(Fault.DIVERGED)
        # It looks only at the start of a substep.
        if not abs(qvel := self.qvel.numpy()).max(initial=0) < mujoco.mjMAXVAL:
            self.faults |= torch.from_numpy(~(abs(qvel).max(axis=1) < mujoco.mjMAXVAL)) * int(Fault.DIVERGED)
        self._spins.slow(qvel)
        np.einsum("esc,esci->esi", self._sensors[..., 0], self._sensors[..., 3:], out=self.contact_forces.numpy())
        self._update_poses(None)

    def remember(self) -> None:
        self._saved = [(live.clone(), live) for live in (self.qpos, self.qvel, self.ctrl, self.act, self.warmstart)]
        self._saved.append((self.contact_forces.clone(), self.contact_forces))

    def undo_failures(self) -> None:
        if len(failed := np.flatnonzero(self.faults.numpy() & RECOVERABLE)):
            for saved, live in self._saved:
                live[failed] = saved[failed]
            self._update_poses(failed)

    def clear(self, mask: Tensor) -> None:
        self._batch.reset(np.flatnonzero(mask.numpy()), stage=_STAGE.mjSTAGE_NONE)
        self.contact_forces[mask] = 0

    def update_poses(self, mask: Tensor) -> None:
        self._update_poses(np.flatnonzero(mask.numpy()))

    def update_constants(self, mask: Tensor) -> None:
        self._batch.set_const(np.flatnonzero(mask.numpy()))

    def overlaps(self, env: int, margin: float = 0.0) -> list[tuple[tuple[str, ...], float]]:
        """The bodies of each contact in one env, and how deep it is. Shapes up to `margin` apart count too."""
        model, data = self._batch.get_model(env), self._batch.get_data(env)
        if margin:
            model.geom_margin = margin / 2
            mujoco.mj_setConst(model, mujoco.MjData(model))
        mujoco.mj_fwdPosition(model, data)
        owners = [self._owners[model.geom(index).name] for index in range(model.ngeom)]
        contacts = (each for each in data.contact if GUARD_PRIORITY not in model.geom_priority[each.geom])
        return [(tuple(sorted(owners[geom] for geom in contact.geom)), -contact.dist) for contact in contacts]

    def close(self) -> None:
        vars(self).clear()

    def _update_poses(self, ids: np.ndarray | None) -> None:
        rows = slice(None) if ids is None else ids
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            self._kinematics.bind(name)[rows] = self._batch.bind(name)[rows]
        self._kinematics.forward(ids, stage=_STAGE.mjSTAGE_POS)
        poses = self.body_poses.numpy()
        poses[rows, :, :3], poses[rows, :, 3:] = self._xpos[rows], self._xquat[rows]


def _dynamics_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """The model that is stepped: welded bodies are merged, which leaves the state's layout as it is."""
    spec = spec.copy()
    spec.compiler.fusestatic = True
    return spec.compile()


def _kinematics_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    spec = spec.copy()
    for body in spec.bodies:  # They may get their mass from their geoms. An MJCF's have compiler options of their own.
        body.compiler.boundmass = body.compiler.boundinertia = 1e-3
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT | mujoco.mjtDisableBit.mjDSBL_SENSOR
    for kind in ("sensors", "actuators", "equalities", "tendons", "pairs", "geoms", "meshes"):
        for element in getattr(spec, kind):
            spec.delete(element)
    return spec.compile()
