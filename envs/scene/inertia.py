"""Repairs the masses and inertias that robots' files hold and no solid has. PhysX takes them, and MuJoCo does not."""

from dataclasses import replace

import numpy as np

from manibench.envs.scene.description import Inertial, Link, Pose

_LEAST = 1e-6
WEIGHTLESS = Inertial(_LEAST, Pose(), ((_LEAST, 0.0, 0.0), (0.0, _LEAST, 0.0), (0.0, 0.0, _LEAST)))
"""What SAPIEN gives a link that has neither a mass nor a shape."""
_SMALLEST_MOMENT = 1e-12


def repaired(link: Link) -> Link:
    """The link itself if its inertia is sound.

    With no mass or no inertia it gets those of its shapes, as in SAPIEN. Where one moment exceeds the sum of the other
    two, those two grow equally.
    """
    if link.inertial is None:
        return link
    if link.inertial.mass <= 0 or not np.any(link.inertial.inertia):
        return replace(link, inertial=None)
    moments, axes = np.linalg.eigh(link.inertial.inertia)
    if moments[0] >= _SMALLEST_MOMENT and moments[0] + moments[1] >= moments[2]:
        return link
    moments = np.maximum(moments, _SMALLEST_MOMENT)
    moments[:2] += max(0.0, (1 + 1e-6) * moments[2] - moments[:2].sum()) / 2
    x, y, z = (tuple(row) for row in (axes * moments @ axes.T).tolist())
    return replace(link, inertial=replace(link.inertial, inertia=(x, y, z)))
