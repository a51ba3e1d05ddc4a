"""The comparisons. They know nothing about a particular task. docs/parity.md explains each one."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import scipy.stats
import torch
from torch import Tensor

from manibench.cli.parity.episodes import Episodes, play, replay
from manibench.cli.parity.pusher import Pusher
from manibench.envs import BatchedEnv
from manibench.envs.tasks.task import Task
from manibench.envs.tensors import flatten, leaves, tree_map


@dataclass(frozen=True)
class Check:
    name: str
    measured: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def passed(self) -> bool:
        """NaN, from a check that found nothing to measure, fails."""
        low, high = self.at_least, self.at_most
        return (-math.inf if low is None else low) <= self.measured <= (math.inf if high is None else high)

    def row(self) -> dict[str, Any]:
        limits = [
            f"{sign} {limit:g}" for sign, limit in (("≥", self.at_least), ("≤", self.at_most)) if limit is not None
        ]
        verdict = ("pass" if limits else "") if self.passed else "FAIL"
        return {"check": self.name, "measured": self.measured, "limit": ", ".join(limits), "result": verdict}


def same_state(pairs: Sequence[tuple[Episodes, BatchedEnv]]) -> Iterator[Check]:
    """Put each recorded state into the other simulator, and compare what the two make of it."""
    observation_errors, reward_errors, counts = [], [], Counter[str]()
    for episodes, env in pairs:
        for t, state in enumerate(episodes.states):
            env.set_state_dict(state)
            observation, info, expected = env.get_obs(), env.evaluate(), episodes.observations[t]
            reward = env.get_reward(observation, episodes.actions[t - 1] if t else None, info)
            counts["layout"] += _layout(observation) != _layout(expected) or _layout(env.get_state_dict()) != _layout(
                state
            )
            observation_errors.append(_largest_difference(observation, expected))
            reward_errors.append(_largest_difference(reward, episodes.rewards[t]))
            counts["flags"] += int((info["success"] != episodes.successes[t]).sum())
            counts["successful"] += int(episodes.successes[t].sum())
    yield Check("same state: differing names, order or shapes", counts["layout"], at_most=0)
    yield Check("same state: largest observation error", _largest(observation_errors), at_most=1e-4)
    yield Check("same state: largest reward error", _largest(reward_errors), at_most=1e-4)
    yield Check("same state: differing success flags", counts["flags"], at_most=0)
    yield Check("same state: successful states among them", counts["successful"], at_least=1)


def reset_distribution(ours: BatchedEnv, theirs: BatchedEnv, resets: int) -> Iterator[Check]:
    here, there = _reset_features(ours, resets), _reset_features(theirs, resets)
    yield Check("resets: p-value of agreement", agreement(here, there), at_least=1e-3)
    spans = here.amax(0) - here.amin(0)
    shifted = here.clone()
    shifted[:, spans.argmax()] += 0.1 * spans.max()
    yield Check("resets: the same, with one range shifted by a tenth", agreement(shifted, there), at_most=1e-3)


def agreement(first: Tensor, second: Tensor) -> float:
    """The smallest Kolmogorov-Smirnov p-value over the columns of two samples, with Bonferroni's correction.

    A column that is constant in both must be the same constant: rounding errors would fail the test.
    """
    constant = torch.stack([sample.amax(0) - sample.amin(0) < 1e-5 for sample in (first, second)]).all(0)
    if ((first[0] - second[0])[constant].abs() > 1e-4).any():
        return 0.0
    p_values = scipy.stats.ks_2samp(first[:, ~constant].numpy(), second[:, ~constant].numpy()).pvalue
    return float(min(1.0, p_values.min(initial=1.0) * max(1, len(p_values))))


def free_space(ours: BatchedEnv, theirs: BatchedEnv, rounds: int = 3) -> Iterator[Check]:
    """Random actions, in the episodes in which ManiSkill's tool stays 6 cm above the table and moves no object."""
    generator, errors = torch.Generator().manual_seed(0), []
    shape = (theirs.num_envs, *(theirs.single_action_space.shape or ()))
    for seed in range(rounds):
        there = play(theirs, lambda _: torch.rand(shape, generator=generator) * 2 - 1, seed=1000 + seed)
        here = replay(ours, there)
        high = torch.stack([obs["extra"]["tcp_pose"][:, 2] > 0.06 for obs in there.observations]).all(0)
        untouched = (_distances(there.states[0], there.states[-1]) < 1e-3).all(1)
        joints = [torch.stack([obs["agent"]["qpos"] for obs in each.observations]) for each in (here, there)]
        errors += (joints[0] - joints[1]).abs().amax(dim=(0, 2))[high & untouched].tolist()
    yield Check("random actions: episodes in free space", len(errors), at_least=10)
    yield Check("random actions: largest joint error (rad)", _largest(errors), at_most=0.02)


def pushes(ours: BatchedEnv, theirs: BatchedEnv, task: Task) -> Iterator[Check]:
    """Push an object in ManiSkill, and replay the same actions here without feedback."""
    there = [play(theirs, Pusher(task, theirs), seed=3000 + seed) for seed in range(2)]
    drifts = _drifts(ours, there)
    yield Check("scripted pushes: objects moved", len(drifts), at_least=10)
    yield Check("scripted pushes: median drift (mm)", drifts.median().item(), at_most=20)


def policy_drift(ours: BatchedEnv, theirs: BatchedEnv, there: Sequence[Episodes]) -> Iterator[Check]:
    """Reported without a limit: a policy strikes an object again and again, so its replay is chaotic in any engine."""
    yield Check("policy's actions: median drift (mm)", _drifts(ours, there).median().item())
    yield Check("policy's actions: ManiSkill's own, started 0.2 mm off", _drifts(theirs, there, 2e-4).median().item())


def same_camera(ours: BatchedEnv, theirs: BatchedEnv, episodes: Episodes) -> Iterator[Check]:
    names = [{index: body.name for index, body in env.segmentation_id_map.items()} for env in (ours, theirs)]
    yield Check("camera: differing segmentation ids", len(names[0].items() ^ names[1].items()), at_most=0)
    views: tuple[list[Any], list[Any]] = [], []
    for count, state in enumerate(episodes.states[::4]):
        rows = (torch.arange(ours.num_envs) + count * ours.num_envs) % len(episodes.successes[0])
        for env, seen in zip((ours, theirs), views, strict=True):
            env.set_state_dict(tree_map(lambda leaf, rows=rows: leaf[rows], state))
            seen.append(env.get_obs())
    here, there = (tree_map(lambda *frames: torch.cat(frames), *seen) for seen in views)
    yield Check(
        "camera: largest matrix error", _largest_difference(here["sensor_param"], there["sensor_param"]), at_most=1e-5
    )

    objects = {
        name: [index] for index, name in names[1].items() if name in episodes.states[0]["actors"] or name == "ground"
    }
    arm = [index for index, name in names[1].items() if name not in objects]
    for camera, images in here["sensor_data"].items():
        reference = there["sensor_data"][camera]
        for name, ids in {"arm": arm, **objects}.items():
            first, second = (torch.isin(each["segmentation"], torch.tensor(ids)) for each in (images, reference))
            if (first | second).any():
                overlap = ((first & second).sum() / (first | second).sum()).item()
                yield Check(f"{camera}: IoU of {name}", overlap, at_least=0.9 if name == "arm" else 0.85)
        errors = (images["depth"].float() - reference["depth"]).abs()
        on_arm = torch.isin(reference["segmentation"], torch.tensor(arm))
        yield Check(f"{camera}: median depth error (mm)", errors.median().item(), at_most=2)
        yield Check(f"{camera}: the same on the arm alone", errors[on_arm].median().item())


def transfer(here: Sequence[Episodes], there: Sequence[Episodes]) -> Iterator[Check]:
    """The policy in both simulators, from the same starts."""
    ours, theirs = (torch.cat([episodes.success_once for episodes in each]) for each in (here, there))
    # A policy that fails everywhere would lose nothing.
    yield Check("transfer: success_once here (%)", 100 * int(ours.sum()) / len(ours), at_least=50)
    yield Check("transfer: success_once in ManiSkill (%)", 100 * int(theirs.sum()) / len(theirs))
    yield Check(
        f"transfer: points lost over {len(ours)} episodes", 100 * int(ours.sum() - theirs.sum()) / len(ours), at_most=5
    )


def _layout(tree: Any) -> Any:
    if isinstance(tree, dict):
        return [(key, _layout(value)) for key, value in tree.items()]
    return tree.shape, tree.dtype


def _largest(values: Sequence[float]) -> float:
    """Unlike `max`, this keeps a NaN."""
    return torch.tensor(values).max().item() if values else math.nan


def _largest_difference(first: Any, second: Any) -> float:
    a, b = flatten(first), flatten(second)
    return (a - b).abs().max().item() if a.shape == b.shape else math.inf


def _distances(first: dict[str, Any], second: dict[str, Any]) -> Tensor:
    """How far each actor is from itself in the other state: [num_envs, actors]."""
    return torch.stack(
        [(state[:, :3] - second["actors"][name][:, :3]).norm(dim=1) for name, state in first["actors"].items()], 1
    )


def _drifts(env: BatchedEnv, recorded: Sequence[Episodes], nudge: float = 0.0) -> Tensor:
    """Millimetres between where each moved object ended and where it ends in a replay that starts it `nudge` off."""
    drifts = []
    for episodes in recorded:
        start = tree_map(torch.clone, episodes.states[0])
        moved = _distances(start, episodes.states[-1]) > 0.01
        for column, state in enumerate(start["actors"].values()):
            state[moved[:, column], :2] += nudge * math.sqrt(0.5)
        drifts.append(1000 * _distances(replay(env, episodes, start).states[-1], episodes.states[-1])[moved])
    return torch.cat(drifts)


def _reset_features(env: BatchedEnv, resets: int) -> Tensor:
    """The state, and the offsets between actors, which show whether they are placed together."""
    samples = []
    for count in range(math.ceil(resets / env.num_envs)):
        env.reset(seed=None if count else 2000)
        state = env.get_state_dict()
        offsets = [a[:, :3] - b[:, :3] for a, b in itertools.combinations(leaves(state["actors"]), 2)]
        samples.append(torch.cat([flatten(state), *offsets], dim=1))
    return torch.cat(samples)
