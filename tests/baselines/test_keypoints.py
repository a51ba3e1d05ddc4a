"""The keypoint encoder: its kernels against torch, its slopes against autograd, and its points by hand."""

import contextlib
import functools
import math
import types

import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_identical
from manibench.baselines.learning.graphs import capture_on_cuda
from manibench.baselines.networks import keypoint_gpu_kernel, keypoints
from manibench.baselines.networks.keypoints import Keypoints
from manibench.envs.utils import warp_runtime

RED, BLUE = 0, 2
"""Of the filters as they start."""


def noise(seed, *shape, high=256):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def unevenly_filtered(cameras, with_depth, by_colour=True):
    encoder = Keypoints(cameras, with_depth, by_colour=by_colour)
    encoder.filters.data += 0.3 * torch.randn(encoder.filters.shape, generator=torch.Generator().manual_seed(0))
    return encoder


def assert_same_sums(ours, expected):
    scale = (1 + expected[:, :, :1, :1]) * torch.tensor([1, 1000, 1000, 1000, 1000])[:, None]
    torch.testing.assert_close(ours.cpu() / scale, expected / scale, rtol=0, atol=3e-5)


each_kernel = pytest.mark.parametrize(
    ("kernel", "device"),
    [
        pytest.param(functools.partial(keypoints._weighted_sums_on_cpu, num_threads=1), "cpu", id="the CPU's"),
        pytest.param(keypoints._weighted_sums_on_gpu, "cpu", id="the GPU's on a CPU"),
        pytest.param(keypoints._weighted_sums_on_gpu, "cuda", id="the GPU's", marks=pytest.mark.cuda),
    ],
)


@each_kernel
@pytest.mark.parametrize("by_colour", [True, False])
@given(st.integers(8, 50), st.integers(8, 150), st.integers(1, 3), st.booleans(), st.sampled_from([40, 256]))
def test_a_kernel_gives_torchs_sums(kernel, device, by_colour, height, width, cameras, with_depth, high):
    images = noise(height, 2, height, width, cameras * (4 if with_depth else 3), high=high)
    filters = unevenly_filtered(cameras, with_depth).filters.detach() / 32
    ours = kernel(images.to(device), filters.to(device), 160, by_colour)
    assert_same_sums(ours, keypoints.weighted_sums(images, filters, 160, by_colour))


@each_kernel
def test_a_kernel_cuts_off_scores_whose_exponentials_would_overflow(kernel, device):
    images = torch.zeros(1, 8, 8, 3, dtype=torch.uint8, device=device)
    images[0, 4, 4] = 255  # It scores 3,060, and its four neighbours -765.
    sums = kernel(images, torch.ones(1, 4, 8, device=device), 160, by_colour=False)
    assert sums[0, 0, 0, 0].tolist() == pytest.approx([math.exp(60)] * 8, rel=1e-5)


def test_the_gpus_kernel_takes_strided_tensors_and_an_empty_batch():
    images = noise(0, 6, 4, 20, 12).permute(0, 2, 3, 1)[1::2]
    filters = (unevenly_filtered(1, with_depth=True).filters.detach() / 32).mT.contiguous().mT
    ours = keypoints._weighted_sums_on_gpu(images, filters, 260, True)
    assert_same_sums(ours, keypoints.weighted_sums(images, filters, 260, True))
    assert keypoints._weighted_sums_on_gpu(images[:0], filters, 260, True).shape == (0, 1, 4, 5, 8)


def test_the_gpus_kernel_compiles_for_gpus(tmp_path):
    warp_runtime.start_warp()
    wp.compile_aot_module(keypoint_gpu_kernel, arch=[75, 80, 90], module_dir=tmp_path, use_ptx=False)
    assert sorted(path.name.split(".")[-2] for path in tmp_path.rglob("*.cubin")) == ["sm75", "sm80", "sm90"]


@pytest.mark.parametrize(
    ("seen_by_warp", "arch", "expected"), [(True, 75, True), (True, 70, False), (False, 75, False)]
)
def test_the_kernel_is_only_for_gpus_that_warp_can_use(monkeypatch, seen_by_warp, arch, expected):
    warp_runtime.start_warp()
    monkeypatch.setattr(warp_runtime, "using", contextlib.nullcontext)
    monkeypatch.setattr(wp, "get_cuda_device_count", lambda: int(seen_by_warp))
    monkeypatch.setattr(wp, "get_cuda_device", lambda _: types.SimpleNamespace(arch=arch, name="a GPU"))
    assert keypoints.has_gpu_kernel.__wrapped__(torch.device("cuda:0")) == expected


@pytest.mark.cuda
def test_a_graph_of_the_gpus_kernel_repeats_its_bits_on_new_images_and_filters():
    encoder, images = Keypoints(2, with_depth=True).cuda(), noise(0, 16, 64, 64, 8).cuda()
    assert keypoints.has_gpu_kernel(images.device)
    replay, replayed = capture_on_cuda(lambda: dict(enumerate(encoder(images))))
    images.copy_(noise(1, *images.shape))
    encoder.load_state_dict(unevenly_filtered(2, with_depth=True).state_dict())
    replay()
    assert_identical(replayed, dict(enumerate(encoder(images))))


def test_threads_and_batch_sizes_change_nothing():
    images, encoder = noise(0, 100, 64, 64, 3), Keypoints(1, with_depth=False)
    alone = encoder(images)
    encoder.num_threads = 3
    assert_identical(dict(enumerate(encoder(images))), dict(enumerate(alone)))
    assert_identical(encoder(images[70:71])[0], alone[0][70:71])
    assert encoder(images[:0])[0].shape == (0, 1, 3, 8)


@pytest.mark.parametrize("background", [(220, 130, 80), (60, 140, 90), (200, 200, 200)])
def test_a_point_lies_on_its_colour_in_each_camera_whatever_the_background(background):
    images = torch.tensor([*background, *background, 90, 90], dtype=torch.uint8).repeat(1, 64, 32, 1)
    images[0, 47, 7, :3] = torch.tensor([20, 40, 255], dtype=torch.uint8)
    images[0, 15, 23, 3:6] = torch.tensor([255, 0, 0], dtype=torch.uint8)
    images[0, 15, 23, 7] = 102
    points, _ = Keypoints(2, with_depth=True)(images)
    assert points[0, 0, :3, BLUE].tolist() == pytest.approx([15 / 32 - 1, 95 / 64 - 1, 90 / 255], abs=1e-3)
    assert points[0, 1, :3, RED].tolist() == pytest.approx([47 / 32 - 1, 31 / 64 - 1, 102 / 255], abs=1e-3)


def test_a_point_lies_at_the_centre_of_a_face_on_an_uneven_table_and_its_amount_falls_as_the_face_is_hidden():
    images = (noise(0, 64, 64, 1, high=50) + torch.tensor([170, 90, 40], dtype=torch.uint8)).repeat(2, 1, 1, 1)
    images[0, 30:33, 10:14] = images[1, 30:33, 10:11] = torch.tensor([20, 40, 200], dtype=torch.uint8)
    whole, quarter = Keypoints(1, with_depth=False)(images)[0][:, 0, :, BLUE]
    assert whole[:2].tolist() == pytest.approx([12 / 32 - 1, 31.5 / 32 - 1], abs=1e-4)
    assert (whole[2] - quarter[2]).item() == pytest.approx(math.log(4) / 10, abs=1e-4)


@pytest.mark.parametrize("by_colour", [False, True])
@pytest.mark.parametrize("with_depth", [False, True])
def test_the_stored_slopes_give_autograds_gradient(with_depth, by_colour):
    images = noise(1, 3, 12, 10, 8 if with_depth else 6, high=90)
    encoder = unevenly_filtered(2, with_depth, by_colour)
    direction = torch.randn(3, encoder.size, generator=torch.Generator().manual_seed(2))
    sums = keypoints.weighted_sums(images, encoder.filters / 32, 160, by_colour)[:, :, :, 0]
    total = 1 + sums[:, :, :1]
    amounts = [total.log() / 10] if by_colour else []
    through_every_pixel = torch.cat([sums[:, :, 1 : 3 + with_depth] / total, *amounts], dim=2).flatten(1)
    points, slopes = encoder(images)
    torch.testing.assert_close(points.flatten(1), through_every_pixel, rtol=0, atol=1e-5)
    through_slopes = encoder.along(slopes)
    ours, expected = (
        torch.autograd.grad(y, encoder.filters, direction)[0] for y in (through_slopes, through_every_pixel)
    )
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)
