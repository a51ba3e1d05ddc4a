# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""What follows MuJoCo Warp's step. As kernels it joins the captured graphs, and costs Python nothing."""

import mujoco
import warp as wp

from manibench.envs.physics import base, model

wp.set_module_options({"enable_backward": False})

DIVERGED = wp.constant(int(base.Fault.DIVERGED))
RECOVERABLE = wp.constant(base.RECOVERABLE)
CONTACT_SLOTS = wp.constant(model.CONTACT_SLOTS)
FASTEST_SPIN = wp.constant(model.FASTEST_SPIN)
LARGEST_VALUE = wp.constant(mujoco.mjMAXVAL)


@wp.kernel
def flag_faults(meanings: wp.array[wp.vec2i], qvel: wp.array2d[float], overflow: wp.array[int], faults: wp.array[int]):
    """Each of `meanings` is some of MuJoCo Warp's overflow bits, and the `Fault` that they mean."""
    env = wp.tid()
    found = faults[env]
    for i in range(meanings.shape[0]):
        if (overflow[env] & meanings[i][0]) != 0:
            found = found | meanings[i][1]
    for dof in range(qvel.shape[1]):
        if not wp.isfinite(qvel[env, dof]) or wp.abs(qvel[env, dof]) >= LARGEST_VALUE:
            found = found | DIVERGED
    faults[env] = found
    overflow[env] = 0


@wp.kernel
def slow_spins(spin_dofs: wp.array[int], kept: float, qvel: wp.array2d[float]):
    env = wp.tid()
    for body in range(spin_dofs.shape[0]):
        first = spin_dofs[body]
        speed = wp.length(wp.vec3(qvel[env, first], qvel[env, first + 1], qvel[env, first + 2]))
        for i in range(3):
            qvel[env, first + i] = qvel[env, first + i] * kept * FASTEST_SPIN / wp.max(speed, FASTEST_SPIN)


@wp.kernel
def sum_contact_forces(sensordata: wp.array2d[float], forces: wp.array2d[float]):
    """A slot holds a force in the contact's frame, whose first number is along the normal, and then that normal."""
    env, column = wp.tid()
    sensor, axis = column // 3, column % 3
    total = float(0.0)
    for slot in range(CONTACT_SLOTS):
        start = 6 * (sensor * CONTACT_SLOTS + slot)
        total += sensordata[env, start] * sensordata[env, start + 3 + axis]
    forces[env, column] = total


@wp.kernel
def join_poses(positions: wp.array2d[wp.vec3], quaternions: wp.array2d[wp.quat], poses: wp.array2d[float]):
    """MuJoCo Warp keeps its quaternions in wxyz order, as we do."""
    env, body = wp.tid()
    for i in range(3):
        poses[env, 7 * body + i] = positions[env, body][i]
    for i in range(4):
        poses[env, 7 * body + 3 + i] = quaternions[env, body][i]


@wp.kernel
def clear_rows(selected: wp.array[bool], rows: wp.array2d[float]):
    env, column = wp.tid()
    if selected[env]:
        rows[env, column] = 0.0


@wp.kernel
def restore_failed_rows(faults: wp.array[int], saved: wp.array2d[float], rows: wp.array2d[float]):
    env, column = wp.tid()
    if (faults[env] & RECOVERABLE) != 0:
        rows[env, column] = saved[env, column]
