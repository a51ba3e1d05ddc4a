"""The keypoint encoder: its CPU kernel against torch, its slopes against autograd, and its points by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_identical
from manibench.baselines.networks import keypoints
from manibench.baselines.networks.keypoints import Keypoints

RED, BLUE = 0, 2
"""Of the filters as they start."""


def noise(seed, *shape, high=256):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def unevenly_filtered(cameras, with_depth):
    encoder = Keypoints(cameras, with_depth)
    encoder.filters.data += 0.3 * torch.randn(encoder.filters.shape, generator=torch.Generator().manual_seed(0))
    return encoder


@given(st.integers(8, 50), st.integers(8, 150), st.integers(1, 3), st.booleans(), st.sampled_from([40, 256]))
def test_the_cpus_kernel_gives_torchs_sums(height, width, cameras, with_depth, high):
    images = noise(height, 2, height, width, cameras * (4 if with_depth else 3), high=high)
    filters = unevenly_filtered(cameras, with_depth).filters.detach() / 32
    ours, expected = (
        keypoints._weighted_sums_on_cpu(images, filters, 160, 1),
        keypoints.weighted_sums(images, filters, 160),
    )
    scale = (1 + expected[:, :, :1, :1]) * torch.tensor([1, 1000, 1000, 1000, 1000])[:, None]
    torch.testing.assert_close(ours / scale, expected / scale, rtol=0, atol=3e-5)


def test_threads_and_batch_sizes_change_nothing():
    images, encoder = noise(0, 100, 64, 64, 3), Keypoints(1, with_depth=False)
    alone = encoder(images)
    encoder.num_threads = 3
    assert_identical(dict(enumerate(encoder(images))), dict(enumerate(alone)))
    assert_identical(encoder(images[70:71])[0], alone[0][70:71])
    assert encoder(images[:0])[0].shape == (0, 1, 2, 8)


@pytest.mark.parametrize("background", [(220, 130, 80), (60, 140, 90), (200, 200, 200)])
def test_a_point_lies_on_its_colour_in_each_camera_whatever_the_background(background):
    images = torch.tensor([*background, *background, 90, 90], dtype=torch.uint8).repeat(1, 64, 32, 1)
    images[0, 47, 7, :3] = torch.tensor([20, 40, 255], dtype=torch.uint8)
    images[0, 15, 23, 3:6] = torch.tensor([255, 0, 0], dtype=torch.uint8)
    images[0, 15, 23, 7] = 102
    points, _ = Keypoints(2, with_depth=True)(images)
    assert points[0, 0, :, BLUE].tolist() == pytest.approx([15 / 32 - 1, 95 / 64 - 1, 90 / 255], abs=1e-3)
    assert points[0, 1, :, RED].tolist() == pytest.approx([47 / 32 - 1, 31 / 64 - 1, 102 / 255], abs=1e-3)


@pytest.mark.parametrize("with_depth", [False, True])
def test_the_stored_slopes_give_autograds_gradient(with_depth):
    images, encoder = noise(1, 3, 12, 10, 8 if with_depth else 6, high=90), unevenly_filtered(2, with_depth)
    direction = torch.randn(3, encoder.size, generator=torch.Generator().manual_seed(2))
    sums = keypoints.weighted_sums(images, encoder.filters / 32, 160)[:, :, :, 0]
    through_every_pixel = (sums[:, :, 1 : 1 + encoder.coordinates] / (1 + sums[:, :, :1])).flatten(1)
    through_slopes = encoder.with_gradient(*encoder(images))
    torch.testing.assert_close(through_slopes, through_every_pixel, rtol=0, atol=1e-5)
    ours, expected = (
        torch.autograd.grad(y, encoder.filters, direction)[0] for y in (through_slopes, through_every_pixel)
    )
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)
