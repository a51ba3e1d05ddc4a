import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from manibench.envs.core.fused_seeding import FusedEpisodeRandom
from manibench.envs.core.seeding import EpisodeRandom, _mix
from manibench.envs.utils.warp_runtime import start_warp


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator from seeds 0 and 1234567.
    assert [x % 2**64 for x in _mix(torch.tensor([0, 1234567])).tolist()] == [0xE220A8397B1DCDAF, 6457827717110365317]


@given(st.lists(st.integers(0, 2**63 - 1), min_size=1, max_size=70), st.integers(0, 10**9))
def test_a_draw_depends_only_on_its_own_seed_and_episode(seeds, episode):
    def draws(some):
        rng = EpisodeRandom(torch.tensor(some), torch.full((len(some),), episode))
        return torch.cat([rng.normal(9), rng.uniform(2)], dim=1)

    assert torch.equal(draws(seeds)[-1], draws(seeds[-1:])[0])


def test_draws_follow_their_distributions_and_are_independent():
    seeds = torch.arange(200_000)
    first, second = (EpisodeRandom(seeds, torch.full_like(seeds, episode)) for episode in (0, 1))
    uniform, normal = first.uniform(2, -1, 3), first.normal(2, std=0.5)
    assert scipy.stats.kstest(uniform.flatten(), scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(normal.flatten(), scipy.stats.norm(0, 0.5).cdf).pvalue > 0.01
    columns = torch.cat([uniform, normal, second.uniform(2), uniform.roll(1, 0)], dim=1)
    assert (columns.T.corrcoef() - torch.eye(8)).abs().max() < 0.01


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_kernel_draws_the_same_bits(device):
    start_warp()
    seeds, episodes = torch.tensor([0, 1, 2**32 + 7, 2**63 - 1]), torch.tensor([0, 5, 10**9, 3])
    for stream in (0, 7):
        plain, fused = (
            EpisodeRandom(seeds, episodes, stream),
            FusedEpisodeRandom(seeds.to(device), episodes.to(device), stream),
        )
        for size in (3, 0, 60):
            assert torch.equal(fused._unit(size).cpu(), plain._unit(size))
