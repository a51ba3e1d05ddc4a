"""Compares what a task is: its observations, rewards and success rule, its resets and its cameras."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import scipy.stats
import torch
from torch import Tensor

from manibench.cli.parity.check import Check, largest, largest_difference
from manibench.cli.parity.episodes import Episodes
from manibench.envs import BatchedEnv
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.task import all_sensors
from manibench.envs.utils.tensors import flatten, leaves, tree_map


def same_state(recorded: Sequence[Episodes], env: BatchedEnv) -> Iterator[Check]:
    """Put each recorded state into the other simulator, and compare what the two make of it."""
    errors: dict[str, list[float]] = {"observation": [], "reward": [], "info": []}
    counts = Counter[str]()
    for episodes in recorded:
        for t, state in enumerate(episodes.states):
            env.set_state_dict(state)
            observation, info, expected = env.get_obs(), env.evaluate(), episodes.infos[t]
            reward = env.get_reward(observation, episodes.actions[t - 1] if t else None, info)
            here, there = (observation, info, env.get_state_dict()), (episodes.observations[t], expected, state)
            counts["layout"] += list(map(_layout, here)) != list(map(_layout, there))
            errors["observation"].append(largest_difference(observation, episodes.observations[t]))
            errors["reward"].append(largest_difference(reward, episodes.rewards[t]))
            errors["info"].append(largest_difference(info, expected))
            counts["flags"] += int((info["success"] != expected["success"]).sum())
            counts["successful"] += int(expected["success"].sum())
    yield Check("same state: differing names, order or shapes", counts["layout"], at_most=0)
    for name, each in errors.items():
        yield Check(f"same state: largest {name} error", largest(each), at_most=1e-4)
    yield Check("same state: differing success flags", counts["flags"], at_most=0)
    yield Check("same state: successful states among them", counts["successful"], at_least=1)


def reset_distribution(ours: BatchedEnv, theirs: BatchedEnv, resets: int, reconfigure: bool = False) -> Iterator[Check]:
    """`ours` should be a large batch, as its resets cost little."""
    here, there = _reset_features(ours, max(resets, 2000), reconfigure), _reset_features(theirs, resets, reconfigure)
    yield Check("resets: p-value of agreement", agreement(here, there), at_least=1e-3)
    # The column that is most evenly spread, moved by as much as this many resets can be expected to show.
    spans, share = here.amax(0) - here.amin(0), max(0.1, round(4 / math.sqrt(resets), 2))
    is_continuous = (here.sort(dim=0).values.diff(dim=0) > 0).float().mean(dim=0) > 0.9
    column, shifted = (is_continuous * here.std(0) / (spans + 1e-3)).argmax(), here.clone()
    shifted[:, column] += share * spans[column]
    yield Check(f"resets: the same, with one range shifted by {share:.0%}", agreement(shifted, there), at_most=1e-3)


def agreement(first: Tensor, second: Tensor) -> float:
    """The smallest Kolmogorov-Smirnov p-value over the columns of two samples, with Bonferroni's correction.

    A column that is constant in both must be the same constant: rounding errors would fail the test.
    """
    constant = torch.stack([sample.amax(0) - sample.amin(0) < 1e-5 for sample in (first, second)]).all(0)
    if ((first[0] - second[0])[constant].abs() > 1e-4).any():
        return 0.0
    p_values = scipy.stats.ks_2samp(first[:, ~constant].numpy(), second[:, ~constant].numpy()).pvalue
    return float(min(1.0, p_values.min(initial=1.0) * max(1, len(p_values))))


def same_camera(ours: TaskEnv, theirs: BatchedEnv, states: Sequence[dict[str, Any]]) -> Iterator[Check]:
    """Each state must fit `theirs`, whose observation mode is `rgb+depth+segmentation`."""
    # ManiSkill numbers the actors that it builds anew for each env.
    names = [
        {i: re.sub(r"[-_]0$", "", body.name) for i, body in env.segmentation_id_map.items()} for env in (ours, theirs)
    ]
    yield Check("camera: differing segmentation ids", len(names[0].items() ^ names[1].items()), at_most=0)
    views: tuple[list[Any], list[Any]] = [], []
    for state in states:
        for env, seen in zip((ours, theirs), views, strict=True):
            env.set_state_dict(state)
            seen.append(env.get_obs())
    here, there = (tree_map(lambda *frames: torch.cat(frames), *seen) for seen in views)
    # ManiSkill's order of a camera's images is not the same in every process.
    layouts = [
        {camera: sorted(_layout(images)) for camera, images in obs["sensor_data"].items()} for obs in (here, there)
    ]
    yield Check(
        "camera: differing names or shapes", int(list(layouts[0].items()) != list(layouts[1].items())), at_most=0
    )
    error = largest_difference(here["sensor_param"], there["sensor_param"])
    yield Check("camera: largest matrix error", error, at_most=1e-5)

    objects = {name: [index] for index, name in names[1].items() if name in states[0]["actors"] or name == "ground"}
    mounted = {camera.name for camera in all_sensors(ours.task) if camera.mount}
    arm = [index for index, name in names[1].items() if name not in objects]
    for camera, images in here["sensor_data"].items():
        reference = there["sensor_data"][camera]
        colours = (images["rgb"].float() - reference["rgb"]).abs().mean(dim=3, keepdim=True)
        limit = 8 if camera in mounted else 4
        yield Check(f"{camera}: mean colour error (of 255)", colours.mean().item(), at_most=limit)
        for name, ids in {"arm": arm, **objects}.items():
            first, second = (torch.isin(each["segmentation"], torch.tensor(ids)) for each in (images, reference))
            if (first | second).any():
                overlap = ((first & second).sum() / (first | second).sum()).item()
                yield Check(f"{camera}: IoU of {name}", overlap, at_least=0.9 if name == "arm" else 0.85)
            if second.any():  # The arm's outlines and small parts are those of decimated meshes.
                error = colours[second].mean().item()
                yield Check(f"{camera}: colour error of {name}", error, at_most=16 if name == "arm" else 8)
        errors = (images["depth"].float() - reference["depth"]).abs()
        yield Check(f"{camera}: median depth error (mm)", errors.median().item(), at_most=2)
        if (on_arm := torch.isin(reference["segmentation"], torch.tensor(arm))).any():
            yield Check(f"{camera}: median depth error on the arm", errors[on_arm].median().item(), at_most=2)


def _layout(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return [(key, _layout(value)) for key, value in tree.items()]
    return tree.shape, tree.dtype


def _reset_features(env: BatchedEnv, resets: int, reconfigure: bool) -> Tensor:
    """The state, and the offsets between actors, which show whether they are placed together."""
    samples = []
    for count in range(math.ceil(resets / env.num_envs)):
        env.reset(seed=None if count else 2000, options={"reconfigure": reconfigure})
        state = env.get_state_dict()
        state.pop("contacts", None)  # ManiSkill keeps the last episode's until its next step.
        offsets = [a[:, :3] - b[:, :3] for a, b in itertools.combinations(leaves(state["actors"]), 2)]
        samples.append(torch.cat([flatten(state), *offsets], dim=1))
    return torch.cat(samples)
