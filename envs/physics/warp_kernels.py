# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""What surrounds MuJoCo Warp's step. As kernels it joins the captured graphs, and costs Python nothing."""

import mujoco
import warp as wp

from manibench.envs.physics import base, guards, model, spins

wp.set_module_options({"enable_backward": False})

DIVERGED = wp.constant(int(base.Fault.DIVERGED))
RECOVERABLE = wp.constant(base.RECOVERABLE)
CONTACT_SLOTS = wp.constant(model.CONTACT_SLOTS)
FASTEST_SPIN = wp.constant(spins.FASTEST_SPIN)
UNGUARDED_TRAVEL = wp.constant(guards.UNGUARDED_TRAVEL)
WIDEST_GAP = wp.constant(guards.WIDEST_GAP)
SMALLEST_VALUE = wp.constant(mujoco.mjMINVAL)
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
def limit_drives(
    actuators: wp.array[int],
    positions: wp.array[int],
    dofs: wp.array[int],
    gains: wp.array[wp.vec3],
    armature: wp.array[float],
    nominal: wp.array[float],
    raised: wp.array[float],
    ctrl: wp.array2d[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    qacc: wp.array2d[float],
    force_ranges: wp.array2d[wp.vec2],
):
    """As `RaisedDrives.force_ranges`."""
    env, i = wp.tid()
    force = wp.dot(gains[i], wp.vec3(ctrl[env, actuators[i]], qpos[env, positions[i]], qvel[env, dofs[i]]))
    lowered = wp.min(raised[i], nominal[i] + armature[i] * wp.abs(qacc[env, dofs[i]]))
    backwards = wp.where(force < -nominal[i], lowered, raised[i])
    forwards = wp.where(force > nominal[i], lowered, raised[i])
    force_ranges[env, actuators[i]] = wp.vec2(-backwards, forwards)


@wp.kernel
def set_gaps(
    guards: wp.array[int],
    actuators: wp.array[int],
    positions: wp.array[int],
    dofs: wp.array[int],
    speed_gains: wp.array[wp.vec2],
    reaches: wp.array2d[float],
    ctrl: wp.array2d[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    gaps: wp.array2d[float],
):
    """As `Travel.gaps`."""
    env = wp.tid()
    furthest = float(0.0)
    for tree in range(reaches.shape[1]):
        travel = float(0.0)
        for i in range(reaches.shape[0]):
            heading_for = wp.dot(speed_gains[i], wp.vec2(ctrl[env, actuators[i]], qpos[env, positions[i]]))
            travel += wp.max(wp.abs(heading_for), wp.abs(qvel[env, dofs[i]])) * reaches[i, tree]
        furthest = wp.max(furthest, travel)
    for i in range(guards.shape[0]):
        gaps[env, guards[i]] = wp.clamp(furthest - UNGUARDED_TRAVEL, 0.0, WIDEST_GAP)


@wp.kernel
def slow_spins(
    dofs: wp.array[int], inertias: wp.array[wp.mat33], kept: float, squared_steps: float, qvel: wp.array2d[float]
):
    """As `Spins.slow`."""
    env, body = wp.tid()
    first = dofs[body]
    spin = wp.vec3(qvel[env, first], qvel[env, first + 1], qvel[env, first + 2])
    momentum = inertias[body] * spin
    torque = wp.cross(spin, momentum)
    gained = squared_steps * wp.dot(torque, wp.inverse(inertias[body]) * torque)
    spin = spin / wp.sqrt(1.0 + gained / (wp.dot(spin, momentum) + SMALLEST_VALUE))
    spin = spin * kept * FASTEST_SPIN / wp.max(wp.length(spin), FASTEST_SPIN)
    for i in range(3):
        qvel[env, first + i] = spin[i]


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
