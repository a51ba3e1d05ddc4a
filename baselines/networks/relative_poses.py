"""Where the things in a state observation lie and point, as seen from each other."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from manibench.envs.utils import poses

_KNEE = 0.01
"""Metres. Offsets count in proportion up to about this, and by their logarithm beyond."""


class RelativePoses(nn.Module):
    """A fixed function of the observation, so a policy that reads it knows nothing more.

    A fit of a millimetre is a small difference of large coordinates, which a small network finds only slowly.
    """

    positions: Tensor
    quaternions: Tensor
    others: Tensor
    pairs: Tensor
    frame_pairs: Tensor

    def __init__(self, pose_columns: Sequence[int], point_columns: Sequence[int]) -> None:
        """Each pose (7 columns) and point (3 columns) is given by its first column."""
        super().__init__()
        frames, places = range(len(pose_columns)), range(len(pose_columns) + len(point_columns))
        pairs, frame_pairs = list(itertools.combinations(places, 2)), list(itertools.combinations(frames, 2))
        indices = {
            "positions": [[first + axis for axis in range(3)] for first in (*pose_columns, *point_columns)],
            "quaternions": [[first + part for part in range(3, 7)] for first in pose_columns],
            "others": [[place for place in places if place != frame] for frame in frames],
        }
        for name, values in indices.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)
        for name, both in (("pairs", pairs), ("frame_pairs", frame_pairs)):
            self.register_buffer(name, torch.tensor(both, dtype=torch.int64).view(-1, 2).T, persistent=False)
        self.size = 3 * (len(pairs) + self.others.numel()) + 6 * (len(frames) + len(frame_pairs))

    def forward(self, state: Tensor) -> Tensor:
        """[n, size]: offsets in the world and in each pose's frame, then each pose's axes in the world and in others'.

        Two axes stand for a rotation. Unlike a quaternion, they never jump.
        """
        places, q = state[:, self.positions], state[:, self.quaternions]
        axes = poses.rotate(q[:, :, None], torch.eye(3, device=state.device).expand(*q.shape[:2], 3, 3))
        in_world = places[:, self.pairs[1]] - places[:, self.pairs[0]]
        in_frames = (places[:, self.others] - places[:, : q.shape[1], None]) @ axes.mT
        offsets = torch.cat([in_world.flatten(1), in_frames.flatten(1)], dim=1)
        turns = axes[:, self.frame_pairs[1], :2] @ axes[:, self.frame_pairs[0]].mT
        return torch.cat([(offsets / _KNEE).asinh(), axes[:, :, :2].flatten(1), turns.flatten(1)], dim=1)
