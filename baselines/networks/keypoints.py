"""Finds where things are in an image: a spatial soft arg-max (Levine and others, 2016) over learned colour filters.

Only pixels that stand out from four pixels around them are looked at. That needs no picture of the empty scene, so
cameras may move. The filters read a pixel's colour, which is even over a face, so a point lies at the face's centre.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from manibench.envs.utils.errors import UsageError

FILTERS = 8
"""For each camera. The CPU's kernel holds them in the lanes of one vector."""

_TEMPERATURE = 32
"""Scores are divided by this."""
_LARGEST_SCORE = 60.0
"""Scores are cut off here, so that their exponentials can be added in float32."""
_AMOUNT_SCALE = 0.1
_MOST_CAMERAS = 256
"""A pixel of all of them must fit in the `RUN` of keypoint_sums.h."""
_FEWEST_PIXELS_FOR_A_THREAD = 32 * 64 * 64


class Keypoints(nn.Module):
    """Each filter gives one point: the mean of the pixels' places, weighted by the exponential of its score there.

    A point is x and y from -1 to 1; with depth, the mean depth byte over 255; and its amount, a tenth of the log of
    all that weight, which falls as a thing is hidden. Where no pixel scores well, all are near zero.
    """

    def __init__(self, cameras: int, with_depth: bool, faintest: int = 160, by_colour: bool = True) -> None:
        """Pixels whose channels' contrasts add up to less than `faintest` are ignored.

        Without `by_colour`, as in checkpoints before format 4, the filters read the contrasts, and there is no amount.
        """
        super().__init__()
        self._faintest, self._by_colour = faintest, by_colour
        if cameras > _MOST_CAMERAS:
            raise UsageError(f"The keypoint encoder takes at most {_MOST_CAMERAS} cameras, got {cameras}.")
        hues = torch.eye(3) - 1 / 3
        brightness = torch.ones(1, 3)
        colours = nn.functional.normalize(torch.cat([hues, -hues, brightness, -brightness]), dim=1)
        self.filters = nn.Parameter(nn.functional.pad(colours, (0, 1)).T.repeat(cameras, 1, 1))
        """[cameras, 4, FILTERS], on red, green, blue and depth. They start as six hues, bright and dark."""
        self._places = 3 if with_depth else 2
        self.size = cameras * (self._places + by_colour) * FILTERS
        self.num_threads = 1
        """For a CPU. The result does not depend on it."""

    def scratch_bytes(self, image_shape: tuple[int, int, int]) -> int:
        """The memory that `forward` needs for each image."""
        height, width, channels = image_shape
        if self.filters.is_cpu:
            return 0
        if has_gpu_kernel(self.filters.device):
            return 1920 * len(self.filters) * width  # Its sums for each column.
        return 64 * height * width * channels  # torch holds every pixel's scores at once.

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [n, H, W, channels], laid out as `Inputs["rgb"]`, to the points and their slopes.

        The points are [n, cameras, coordinates, FILTERS]. The slopes [n, cameras, coordinates, 4, FILTERS] are each
        coordinate's derivatives by its filter's four weights. Neither has a gradient: see `along`.
        """
        arguments = images, self.filters.detach() / _TEMPERATURE, self._faintest, self._by_colour
        if torch.compiler.is_compiling():  # Neither `torch.compile` nor an export can trace Warp's kernels.
            sums = weighted_sums(*arguments)
        elif images.is_cpu:
            sums = _weighted_sums_on_cpu(*arguments, self.num_threads)
        elif has_gpu_kernel(images.device):
            sums = _weighted_sums_on_gpu(*arguments)
        else:
            sums = weighted_sums(*arguments)
        total = 1 + sums[:, :, :1, :1]  # As if one blank pixel lay at zero.
        means = sums[:, :, : 1 + self._places] / total
        points, mean_values = means[:, :, 1:, 0], means[:, :, :1, 1:]
        slopes = means[:, :, 1:, 1:] - points[:, :, :, None] * mean_values
        if self._by_colour:
            points = torch.cat([points, _AMOUNT_SCALE * total[:, :, 0].log()], dim=2)
            slopes = torch.cat([slopes, _AMOUNT_SCALE * mean_values], dim=2)
        return points, slopes / _TEMPERATURE

    def along(self, slopes: Tensor) -> Tensor:
        """[n, size]: the slopes times the filters. To first order, it changes with the filters as the points do.

        So a rollout's every sample trains the filters, and no image is looked at twice.
        """
        return (slopes * self.filters[:, None]).sum(dim=3).flatten(1)


def colour_of(rgb: Tensor) -> Tensor:
    """What the filters read of bytes [..., 3]: the hue, which shading changes little, and a part of the brightness."""
    mean = rgb.mean(dim=-1, keepdim=True)
    return 640 * (rgb - mean) / (mean + 80) + 1.5 * (mean - 128)


def weighted_sums(images: Tensor, filters: Tensor, faintest: int, by_colour: bool) -> Tensor:
    """Sum exp(score) * place * value over the pixels, to [n, cameras, 4 places, 5 values, FILTERS].

    The places are 1, x, y and depth. The values are 1, the colour and the depth's contrast; or 1 and the four
    contrasts. Pixels too near the edge to have all their neighbours are left out.
    """
    count, height, width, channels = images.shape
    cameras, reach = len(filters), _reach(images)
    colours = images[..., : 3 * cameras].reshape(count, height, width, cameras, 3)
    depths = images[..., 3 * cameras :, None] if channels > 3 * cameras else torch.zeros_like(colours[..., :1])
    pixels = torch.cat([colours, depths], dim=4).permute(0, 3, 1, 2, 4).float()

    inner, before, after = slice(reach, -reach), slice(None, -2 * reach), slice(2 * reach, None)
    centres = pixels[:, :, inner, inner]
    around = pixels[:, :, inner, before] + pixels[:, :, inner, after]
    around = around + pixels[:, :, before, inner] + pixels[:, :, after, inner]
    contrast = 4 * centres - around
    read = torch.cat([colour_of(centres[..., :3]), contrast[..., 3:]], dim=4) if by_colour else contrast
    scores = (read @ filters[:, None]).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
    weights = torch.where(contrast.abs().sum(dim=4, keepdim=True) >= faintest, scores.exp(), 0.0)

    x, y = ((2 * torch.arange(size, device=images.device)[inner] + 1) / size - 1 for size in (width, height))
    values = nn.functional.pad(read, (1, 0), value=1.0).flatten(2, 3).transpose(2, 3)
    places = (1.0, x[:, None], y[:, None, None], centres[..., 3:] / 255)
    return torch.stack([values @ (weights * place).flatten(2, 3) for place in places], dim=2)


def _weighted_sums_on_cpu(images: Tensor, filters: Tensor, faintest: int, by_colour: bool, num_threads: int) -> Tensor:
    import warp as wp  # It takes a second, which a run from state need not wait for.

    from manibench.baselines.networks import keypoint_kernel
    from manibench.envs.utils.warp_runtime import start_warp

    start_warp()
    sums = filters.new_empty(len(images), len(filters), 4, 5, FILTERS)
    settings = [wp.from_torch(filters.contiguous()), _reach(images), faintest, by_colour, _LARGEST_SCORE]

    def add_up(some_images: Tensor, their_sums: Tensor) -> None:
        arguments = [wp.from_torch(some_images.contiguous()), *settings, wp.from_torch(their_sums.view(-1))]
        wp.launch(keypoint_kernel.weighted_sums, their_sums.shape[:2], arguments, device="cpu")

    threads = max(1, min(num_threads, images.shape[:3].numel() // _FEWEST_PIXELS_FOR_A_THREAD))
    first, *others = zip(images.tensor_split(threads), sums.tensor_split(threads), strict=True)
    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(add_up, *share) for share in others]
        if len(images):
            add_up(*first)
        for job in jobs:
            job.result()
    return sums


@functools.cache
def has_gpu_kernel(device: torch.device) -> bool:
    """Whether this is a GPU that Warp can use. Some builds of torch accept older drivers and older GPUs."""
    if device.type != "cuda":
        return False
    from manibench.envs.utils.warp_runtime import describe_gpu

    return describe_gpu(device) is not None


def _weighted_sums_on_gpu(images: Tensor, filters: Tensor, faintest: int, by_colour: bool) -> Tensor:
    """The kernel adds up each column, and torch adds the columns.

    It runs on torch's current stream and in torch's memory, and never waits. So a CUDA graph can capture it, once a
    first call has loaded the kernel.
    """
    import warp as wp

    from manibench.baselines.networks.keypoint_gpu_kernel import PLACES, VALUES, column_sums
    from manibench.envs.utils.warp_runtime import launch, start_warp

    start_warp()
    reach = _reach(images)
    columns = (len(images), len(filters), images.shape[2] - 2 * reach)
    sums = filters.new_empty(*columns, PLACES * VALUES * FILTERS)
    arguments = [wp.from_torch(images), wp.from_torch(filters), reach, faintest, by_colour, _LARGEST_SCORE]
    launch(column_sums, (*columns, FILTERS), images.device, *arguments, wp.from_torch(sums))
    return sums.sum(dim=2).unflatten(2, (PLACES, VALUES, FILTERS))


def _reach(images: Tensor) -> int:
    """How far a pixel's neighbours are: 3 pixels in an image of 64."""
    return max(1, 3 * min(images.shape[1:3]) // 64)
