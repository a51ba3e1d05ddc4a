"""What the backends do to each free body's spin after a control step."""

import functools
import math
from dataclasses import dataclass

import mujoco
import numpy as np

ANGULAR_DAMPING, FASTEST_SPIN = 0.05, 100.0
"""PhysX slows a free body's spin by this share each second, and limits it to this many rad/s."""


@dataclass(frozen=True)
class Spins:
    """Damps and limits spins as PhysX does, and takes back the energy that the Euler integrator gives a tumbling body.

    With g = w x I w, each step h adds h^2 g.I^-1.g to w.I.w. That would speed a thrown tool up until it diverges.
    """

    dofs: np.ndarray
    """For each free body, the first of the three entries of `qvel` that hold its angular velocity."""
    inertias: np.ndarray
    """[bodies, 3, 3], in the bodies' frames. Only their shape matters, so each has a trace of 1."""
    kept: float
    """The share of a spin that the damping leaves."""
    squared_steps: float
    """The sum of h^2 over a control step, or 0 under another integrator."""

    @classmethod
    def of(cls, model: mujoco.MjModel, substeps: int) -> "Spins":
        is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
        inertias = np.empty((is_free.sum(), 3, 3))
        for inertia, body in zip(inertias, model.jnt_bodyid[is_free], strict=True):
            axes = np.empty((3, 3))
            mujoco.mju_quat2Mat(axes.reshape(9), model.body_iquat[body])
            inertia[:] = axes * model.body_inertia[body] @ axes.T / model.body_inertia[body].sum()
        step, is_euler = model.opt.timestep, model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER
        kept = math.exp(-ANGULAR_DAMPING * substeps * step)
        return cls(model.jnt_dofadr[is_free] + 3, inertias, kept, substeps * step**2 if is_euler else 0.0)

    @functools.cached_property
    def _inverses(self) -> list[np.ndarray | None]:
        """Of the inertias. None for a body such as a cube or a ball, which gains nothing."""
        is_even = [np.array_equal(inertia, inertia[0, 0] * np.eye(3)) for inertia in self.inertias]
        return [None if even else np.linalg.inv(inertia) for even, inertia in zip(is_even, self.inertias, strict=True)]

    def slow(self, qvel: np.ndarray) -> None:
        """Change `qvel` [num_envs, nv] in place."""
        for first, inertia, inverse in zip(self.dofs, self.inertias, self._inverses, strict=True):
            spin = qvel[:, first : first + 3]
            if inverse is not None:
                momentum = np.einsum("ij,ej->ei", inertia, spin)
                torque = np.cross(spin, momentum)
                gained = self.squared_steps * np.einsum("ei,ij,ej->e", torque, inverse, torque)
                energy = np.einsum("ei,ei->e", spin, momentum)
                spin /= np.sqrt(1 + gained / (energy + mujoco.mjMINVAL))[:, None]
            speed = np.sqrt(np.einsum("ei,ei->e", spin, spin))
            spin *= (self.kept * FASTEST_SPIN / np.maximum(speed, FASTEST_SPIN))[:, None]
