"""Batched rigid transforms. A pose is [..., 7]: a position in metres, then a wxyz quaternion.

Everything here gives the same bits whatever the batch size, so it may feed the physics.
"""

import torch
from torch import Tensor

__all__ = [
    "angle_of",
    "arctan",
    "compose",
    "conjugate",
    "from_euler",
    "from_yaw",
    "invert",
    "join",
    "last_euler_angle",
    "multiply",
    "rotate",
    "to_euler",
    "to_local",
    "to_world",
    "yaw_of",
]


def join(p: Tensor, q: Tensor) -> Tensor:
    """A pose from positions [..., 3] and quaternions [..., 4], either of which may be one for all."""
    shape = torch.broadcast_shapes(p.shape[:-1], q.shape[:-1])
    return torch.cat([p.expand(*shape, 3), q.expand(*shape, 4)], dim=-1)


def rotate(q: Tensor, v: Tensor, *, inverse: bool = False) -> Tensor:
    """Rotate vectors [..., 3] by unit quaternions [..., 4]."""
    axis, v = torch.broadcast_tensors(-q[..., 1:] if inverse else q[..., 1:], v)
    twice = 2 * torch.linalg.cross(axis, v)
    return v + q[..., :1] * twice + torch.linalg.cross(axis, twice)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The rotation `b` and then `a`. As in ManiSkill, the product's w is not negative."""
    a, b = torch.broadcast_tensors(a, b)
    w = a[..., :1] * b[..., :1] - (a[..., 1:] * b[..., 1:]).sum(-1, keepdim=True)
    xyz = a[..., :1] * b[..., 1:] + b[..., :1] * a[..., 1:] + torch.linalg.cross(a[..., 1:], b[..., 1:])
    return _with_positive_w(torch.cat([w, xyz], dim=-1))


def conjugate(q: Tensor) -> Tensor:
    """The opposite rotation."""
    return torch.cat([q[..., :1], -q[..., 1:]], dim=-1)


def compose(frame: Tensor, pose: Tensor) -> Tensor:
    """In the world, the pose that is given in `frame`: ManiSkill's `frame * pose`."""
    return join(to_world(frame, pose[..., :3]), multiply(frame[..., 3:], pose[..., 3:]))


def invert(pose: Tensor) -> Tensor:
    """The poses [..., 7] that undo these."""
    return join(rotate(pose[..., 3:], -pose[..., :3], inverse=True), conjugate(pose[..., 3:]))


def to_world(frame: Tensor, point: Tensor) -> Tensor:
    """A point [..., 3] that is given in `frame`."""
    return frame[..., :3] + rotate(frame[..., 3:], point)


def to_local(frame: Tensor, point: Tensor) -> Tensor:
    """A point [..., 3] of the world, in `frame`."""
    return rotate(frame[..., 3:], point - frame[..., :3], inverse=True)


def from_yaw(angle: Tensor) -> Tensor:
    """Quaternions [..., 4] for turns [...] about z, with w not negative."""
    half, zero = angle / 2, torch.zeros_like(angle)
    return _with_positive_w(torch.stack([half.cos(), zero, zero, half.sin()], dim=-1))


def from_euler(angles: Tensor) -> Tensor:
    """Quaternions from ManiSkill's "XYZ" angles [..., 3], whose matrix is Rx Ry Rz."""
    (cx, cy, cz), (sx, sy, sz) = (angles / 2).cos().unbind(-1), (angles / 2).sin().unbind(-1)
    parts = cx * cy * cz - sx * sy * sz, sx * cy * cz + cx * sy * sz, cx * sy * cz - sx * cy * sz
    return _with_positive_w(torch.stack([*parts, cx * cy * sz + sx * sy * cz], dim=-1))


def to_euler(q: Tensor) -> Tensor:
    """The inverse of `from_euler`."""
    w, x, y, z = q.unbind(-1)
    roll = arctan(2 * (w * x - y * z), 1 - 2 * (x * x + y * y))
    return torch.stack([roll, (2 * (x * z + w * y)).clamp(-1, 1).asin(), last_euler_angle(q)], dim=-1)


def last_euler_angle(q: Tensor) -> Tensor:
    """The z of `to_euler`: the yaw of a body that lies flat."""
    w, x, y, z = q.unbind(-1)
    return arctan(2 * (w * z - x * y), w * w + x * x - y * y - z * z)


def yaw_of(q: Tensor) -> Tensor:
    """The heading of the body's x axis."""
    w, x, y, z = q.unbind(-1)
    return arctan(2 * (w * z + x * y), w * w + x * x - y * y - z * z)


def angle_of(q: Tensor) -> Tensor:
    """How far a quaternion turns, from 0 to pi."""
    return 2 * arctan(q[..., 1:].norm(dim=-1), q[..., 0].abs())


def arctan(y: Tensor, x: Tensor) -> Tensor:
    """`atan2` through float64: in float32 its last bit depends on the batch size."""
    return torch.atan2(y.double(), x.double()).float()


def _with_positive_w(q: Tensor) -> Tensor:
    return torch.where(q[..., :1] < 0, -q, q)
