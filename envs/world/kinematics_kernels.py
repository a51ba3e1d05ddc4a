# mypy: ignore-errors
# Warp compiles these functions to C++ and reads their annotations at run time; they are not Python types.
"""An arm's kinematics, with a thread for each env."""

import warp as wp

wp.set_module_options({"enable_backward": False})

# On a CPU, ManiSkill creeps along the screw motion to the goal in up to 100 steps, each with the least joint motion.
# Which of a redundant arm's solutions it ends at depends on that path, so we follow the same path in longer steps.
TOLERANCE = wp.constant(1e-4)
LONGEST_STEP = wp.constant(0.08)  # radians, of any joint
SMALLEST_SHARE = wp.constant(0.2)  # of the remaining way
MOST_STEPS = wp.constant(30)


@wp.struct
class Chain:
    offsets: wp.array[wp.transform]  # from each joint's frame to the next one's, from the root to the tip
    axes: wp.array[wp.vec3]
    slides: wp.array[float]  # 1 for a prismatic joint
    reach: float  # from the first joint


@wp.func
def tip_pose(chain: Chain, qpos: wp.array2d[float], env: int, jacobian: wp.array2d[wp.spatial_vector]) -> wp.transform:
    """Also leaves each joint's twist in `jacobian`: the angular velocity, then the velocity at the root's origin."""
    frame = chain.offsets[0]
    for joint in range(chain.axes.shape[0]):
        local = chain.axes[joint]
        axis = wp.transform_vector(frame, local)
        if chain.slides[joint] > 0.0:
            jacobian[env, joint] = wp.spatial_vector(wp.vec3(), axis)
            motion = wp.transform(local * qpos[env, joint], wp.quat_identity())
        else:
            jacobian[env, joint] = wp.spatial_vector(axis, wp.cross(wp.transform_get_translation(frame), axis))
            motion = wp.transform(wp.vec3(), wp.quat_from_axis_angle(local, qpos[env, joint]))
        frame = frame * motion * chain.offsets[joint + 1]
    return frame


@wp.func
def screw(start: wp.transform, goal: wp.transform) -> wp.spatial_vector:
    """The steady turn, and the velocity at the start, that lead to the goal in unit time."""
    q = wp.transform_get_rotation(goal) * wp.quat_inverse(wp.transform_get_rotation(start))
    axis = wp.vec3(q[0], q[1], q[2]) * wp.where(q[3] < 0.0, -1.0, 1.0)
    sine = wp.max(wp.length(axis), 1e-12)
    turn = axis * (2.0 * wp.atan2(sine, wp.abs(q[3])) / sine)
    way = wp.transform_get_translation(goal) - wp.transform_get_translation(start)
    bend = wp.cross(turn, way)
    return wp.spatial_vector(turn, way - 0.5 * bend + wp.cross(turn, bend) / 12.0)


@wp.func
def solve_symmetric(matrix: wp.spatial_matrix, right: wp.spatial_vector, smallest: float) -> wp.spatial_vector:
    """Gaussian elimination of a positive definite system, whose pivots rounding may not take below `smallest`."""
    a, b = matrix * 1.0, right * 1.0  # Copies.
    for i in range(6):
        a[i, i] = 1.0 / wp.max(a[i, i], smallest)
        for j in range(6):
            if j > i:
                factor = a[i, j] * a[i, i]
                b[j] = b[j] - factor * b[i]
                for k in range(6):
                    if k >= j:
                        a[j, k] = a[j, k] - factor * a[i, k]
    for i in range(5, -1, -1):
        for k in range(6):
            if k > i:
                b[i] = b[i] - a[i, k] * b[k]
        b[i] = b[i] * a[i, i]
    return b


@wp.kernel
def forward(chain: Chain, jacobian: wp.array2d[wp.spatial_vector], qpos: wp.array2d[float], poses: wp.array2d[float]):
    env = wp.tid()
    pose = tip_pose(chain, qpos, env, jacobian)
    for i in range(3):
        poses[env, i] = pose[i]
        poses[env, 4 + i] = pose[3 + i]
    poses[env, 3] = pose[6]


@wp.kernel
def inverse(
    chain: Chain,
    jacobian: wp.array2d[wp.spatial_vector],
    start: wp.array2d[float],
    goals: wp.array2d[float],
    nearest: bool,
    qpos: wp.array2d[float],
):
    """Damped least squares. `qpos` begins as a copy of `start`."""
    env, dof = wp.tid(), chain.axes.shape[0]
    place = wp.vec3(goals[env, 0], goals[env, 1], goals[env, 2])
    goal = wp.transform(place, wp.normalize(wp.quat(goals[env, 4], goals[env, 5], goals[env, 6], goals[env, 3])))
    if not nearest and wp.length(place - wp.transform_get_translation(chain.offsets[0])) > chain.reach:
        return
    damping, lever = wp.where(nearest, 1e-4, 1e-6), wp.where(nearest, 0.1, 1.0)  # A radian counts as `lever` metres.
    for _ in range(wp.where(nearest, 5, MOST_STEPS)):
        tip = tip_pose(chain, qpos, env, jacobian)
        error = screw(tip, goal)
        if wp.length(error) < TOLERANCE:
            return
        gram = wp.identity(6, float) * damping
        for joint in range(dof):
            turn = wp.spatial_top(jacobian[env, joint])
            velocity = wp.spatial_bottom(jacobian[env, joint]) + wp.cross(turn, wp.transform_get_translation(tip))
            column = wp.spatial_vector(lever * turn, velocity)
            jacobian[env, joint] = column
            gram += wp.outer(column, column)
        weighted = wp.spatial_vector(lever * wp.spatial_top(error), wp.spatial_bottom(error))
        weights, longest = solve_symmetric(gram, weighted, damping), float(LONGEST_STEP)
        for joint in range(dof):
            longest = wp.max(longest, wp.abs(wp.dot(jacobian[env, joint], weights)))
        share = wp.min(wp.max(LONGEST_STEP / longest, SMALLEST_SHARE), 1.0 / longest)
        for joint in range(dof):
            qpos[env, joint] = qpos[env, joint] + share * wp.dot(jacobian[env, joint], weights)
    if not nearest:
        for joint in range(dof):
            qpos[env, joint] = start[env, joint]
