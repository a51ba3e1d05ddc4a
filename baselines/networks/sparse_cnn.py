"""`--encoder cnn`: two convolutions and a spatial soft arg-max, run only where an image differs from the usual one.

The first convolution has a kernel and a stride of `PATCH`, and the second is 1 x 1, so each patch can be read alone.
Which patches are read does not depend on the weights. So they are chosen once, and an update never sees the images.
"""

import functools

import torch
from torch import Tensor, nn

from manibench.baselines import ranks

PATCH, KEPT = 4, 80
"""The side of a patch in pixels, and how many of an image's are read."""
WIDTH, POINTS = 32, 24
"""The channels of the first convolution and of the second."""

_GAIN, _COLOUR_GAIN, _AMOUNT_GAIN = 0.3, 16.0, 5.0
"""They set how sharp the first scores are, and how fast Adam moves them."""
_NOISE = 8
"""Of 255. A change of this size counts for as much as is usual, in a patch that never changes."""
_SMALLEST_CHANGE = 32
"""Of 255. A pixel that has changed by less is background, so that another renderer's shading moves no point."""
_UNCHANGED, _LARGEST_SCORE = -10.0, 60.0
"""The amount of a patch in which nothing has changed, and where scores are cut off to add up in float32."""
_IMAGES_FOR_STATISTICS, _FIRST_PACE, _LAST_PACE = 16, 48.0, 0.001
_CACHED_BYTES = 400_000
"""A CPU compares images in chunks of this size, which stay in its cache."""


class SparseCnn(nn.Module):
    """One camera's images to `POINTS` points. Call `select`, and give what it returns to `forward`."""

    background: Tensor
    """[height, width, channels]: the median of the first images."""
    usual_change: Tensor
    """[patches]: a running mean of how far each patch is from the background."""
    pace: Tensor
    """How far the background moves in an update. It falls to almost nothing, or an arm that learned to wait in one
    place would become background, and change what the policy sees."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        """Pixels beyond the last whole patch are left out."""
        super().__init__()
        self._rows, self._columns = height // PATCH, width // PATCH
        self.register_buffer("background", torch.full((self._rows * PATCH, self._columns * PATCH, channels), 128.0))
        self.register_buffer("usual_change", torch.zeros(self._rows * self._columns))
        self.register_buffer("pace", torch.tensor(_FIRST_PACE))
        self.embed = nn.Linear(PATCH**2 * (channels + 1), WIDTH)
        self.embed_summary = nn.Linear(3 + channels, WIDTH, bias=False)
        self.score = nn.Parameter(0.5 * torch.randn(WIDTH, POINTS))
        directions = nn.functional.normalize(torch.randn(channels, POINTS // 2), dim=0)
        self.colour_score = nn.Parameter(torch.cat([directions, -directions], dim=1))
        """A shortcut from a patch's colour. With it, some point starts on almost any small thing of its own colour."""
        self.size = 3 * POINTS

    def select(self, images: Tensor, update_statistics: bool) -> tuple[Tensor, Tensor]:
        """From uint8 [n, height, width, channels], the patches that have changed most, for what is usual in each.

        Returns their pixels, as int8 [n, patches, inputs], and their summaries [n, patches, 3 + channels]: the x and y,
        from -1 to 1, of what has changed in each; the log of how much; and its colour.
        """
        images = images[:, : self._rows * PATCH, : self._columns * PATCH].contiguous()
        if update_statistics:
            self._follow(images[:: max(1, len(images) // _IMAGES_FOR_STATISTICS)])
        background = self.background.round().clamp(0, 255).to(torch.uint8)
        in_chunks = images.is_cpu and not torch.compiler.is_compiling()
        chunks = images.split(max(1, _CACHED_BYTES // background.numel())) if in_chunks else [images]
        changes = torch.cat([self._largest_changes(chunk, background) for chunk in chunks]).float()
        if update_statistics:
            self.usual_change.lerp_(ranks.average(changes.mean(dim=0)), self.pace.clamp(min=1.0) / 100)
        # Devices break ties differently, so there must be none.
        order = torch.arange(changes.shape[1], device=images.device) / changes.shape[1]
        surprise = (changes + order / 100) / (self.usual_change + _NOISE)
        chosen = surprise.topk(min(KEPT, changes.shape[1]), dim=1, sorted=False).indices
        return self._describe(images, background, chosen // self._columns, chosen % self._columns)

    def forward(self, patches: Tensor, summaries: Tensor) -> Tensor:
        """[n, size]: each point's x, then each one's y, then a tenth of the log of each one's weight."""
        rows, gain = summaries.flatten(0, 1), _GAIN
        hidden = nn.functional.linear(
            patches.flatten(0, 1).float(), gain / 64 * self.embed.weight, gain * self.embed.bias
        )
        hidden = hidden.addmm_(rows, self.embed_summary.weight.T, alpha=gain / 3).relu_()
        scores = (hidden @ self.score).addmm_(rows[:, 3:], self.colour_score, alpha=_COLOUR_GAIN)
        scores = scores.add_(rows[:, 2:3], alpha=_AMOUNT_GAIN).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
        places = nn.functional.pad(summaries[..., :2], (0, 1), value=1.0)
        sums = places.mT @ scores.exp().view(-1, summaries.shape[1], POINTS)
        total = sums[:, 2:] + 1e-4
        return torch.cat([sums[:, :2] / total, total.log() / 10], dim=1).flatten(1)

    def _follow(self, images: Tensor) -> None:
        """The background starts as the first images' mean."""
        offsets = images - self.background
        to_mean, to_median = ranks.average(torch.stack([offsets.mean(dim=0), self.pace * offsets.sign_().mean(dim=0)]))
        self.background += torch.where(self.pace == _FIRST_PACE, to_mean, to_median)
        self.pace.mul_(0.9).clamp_(min=_LAST_PACE)

    def _largest_changes(self, images: Tensor, background: Tensor) -> Tensor:
        """[n, patches]"""
        by_rows = _difference(images, background).view(-1, self._rows, PATCH, background[0].numel()).amax(dim=2)
        return by_rows.view(-1, self._rows * self._columns, PATCH * images.shape[3]).amax(dim=2)

    def _describe(self, images: Tensor, background: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """A patch's inputs are its pixels, and how far each has changed. They are halved, to fit in a signed byte."""
        _, height, width, channels = images.shape
        steps = torch.arange(PATCH, device=images.device)
        lines = (rows[..., None] * PATCH + steps) * self._columns + columns[..., None]  # Each is PATCH pixels.
        starts = torch.arange(images.shape[0], device=images.device)[:, None, None] * height * self._columns
        pixels, behind = (
            source.view(-1, PATCH * channels).index_select(0, index.flatten()).view(*rows.shape, PATCH**2, channels)
            for source, index in ((images, starts + lines), (background, lines))
        )
        changes = functools.reduce(torch.maximum, _difference(pixels, behind).unbind(dim=3))
        changes = changes.clamp_(min=_SMALLEST_CHANGE).sub_(_SMALLEST_CHANGE)
        weights = changes.float().square()
        total = weights.sum(dim=2).clamp_(min=1)
        weights = weights / total[..., None]
        across, down = steps.repeat(PATCH), steps[:, None].expand(PATCH, PATCH).flatten()
        x = (columns * PATCH + (weights * across).sum(dim=2) + 0.5) * (2 / width) - 1
        y = (rows * PATCH + (weights * down).sum(dim=2) + 0.5) * (2 / height) - 1
        mean_colour = self.background.mean(dim=(0, 1)).clamp(0, 255)
        colours = torch.stack([(weights * channel).sum(dim=2) for channel in pixels.unbind(dim=3)], dim=2)
        centred = (pixels.flatten(2) >> 1).to(torch.int8) - (mean_colour / 2).to(torch.int8).repeat(PATCH**2)
        amounts = torch.where(total > 1, total.log() / 10, _UNCHANGED)
        summaries = torch.cat([torch.stack([x, y, amounts], dim=2), (colours - mean_colour) / 128], dim=2)
        return torch.cat([centred, (changes >> 1).to(torch.int8)], dim=2), summaries


def _difference(first: Tensor, second: Tensor) -> Tensor:
    """The absolute one, of bytes."""
    return torch.maximum(first, second).sub_(torch.minimum(first, second))
