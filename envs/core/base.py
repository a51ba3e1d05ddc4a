"""The batched env interface, and the parts of it that do not depend on a simulator."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor

from manibench.envs.core import snapshots
from manibench.envs.core.absent import AbsentAttributes
from manibench.envs.core.modes import RENDER_MODES
from manibench.envs.core.seeding import EpisodeRandom, Seed, expand_seed
from manibench.envs.physics.base import RECOVERABLE, Fault, describe_first_fault, raise_faults
from manibench.envs.rendering.mosaic import as_picture, mosaic
from manibench.envs.rendering.rig import CameraImages
from manibench.envs.utils.errors import UsageError, check_choice, check_mapping
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.tensors import flatten, leaves, owned, space_of, tree_map

DEFAULT_SEED = 2022
"""The seed of an env that was never given one."""
_FEW_FRAMES = 16
_RARE_SHARE = 0.05
"""If more of the envs than this overflow in one step, resetting them would change the task."""


class BatchedEnv(gymnasium.Env, AbsentAttributes, ABC):
    """`num_envs` copies of a task. Everything that goes in or comes out is a tensor on `device`, one row for each env.

    Nothing resets by itself; `ManiSkillVectorEnv` adds that. Returned tensors belong to the caller.
    """

    num_envs: int
    device: torch.device
    sim_backend: str
    obs_mode: str
    reward_mode: str
    control_mode: str
    sim_freq: int
    control_freq: int
    max_episode_steps: int
    task_time_limit: int | None
    """The task's own `max_episode_steps`, if it has one."""
    reconfiguration_freq: int
    task_version: int | str
    single_action_space: spaces.Space
    single_observation_space: spaces.Space
    elapsed_steps: Tensor
    """int32 [num_envs], the steps since each env's reset."""
    env_kwargs: dict[str, Any]
    """The arguments of `make` that define the task: never a backend, a device or a batch size."""
    segmentation_id_map: dict[int, Any]
    """From a segmentation id to the link or actor, which has a `name`. Id 0 is the empty background."""

    draws_envs_singly = True
    """False on `physx_cuda`, which draws all its envs whenever one is rendered or reset."""

    metadata = {"render_modes": list(RENDER_MODES)}  # noqa: RUF012

    def __init__(self, num_envs: int, device: torch.device, render_mode: str | None) -> None:
        self.num_envs, self.device, self.render_mode = num_envs, device, render_mode
        self.elapsed_steps = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self.faults = torch.zeros(num_envs, dtype=torch.int32, device=device)
        """`Fault` flags of the steps since they were last read."""
        self.has_unread_faults = False
        self.recovers = False
        """If set, an env that diverges or overflows its own buffers is no error: `check_faults` lists it in `diverged`,
        for the caller to reset."""
        self.diverged = torch.empty(0, dtype=torch.int64, device="cpu")
        self._seeds = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._episodes = torch.zeros_like(self._seeds)
        self._fetched: tuple[Tensor, Tensor] | None = None
        """The indices that `check_faults` last returned, and their mask, which is still on the device."""
        self._warned_of_overflow = False
        self._frame_bytes: dict[tuple[str, ...], int] = {}
        self.state_edits = 0
        """How often a state has been set or restored, which wrappers cannot see for themselves."""
        self._last_edit = torch.zeros_like(self._seeds)

    @abstractmethod
    def get_obs(self) -> Any:
        """The current observation."""

    @abstractmethod
    def get_state_obs(self) -> Tensor:
        """What `obs_mode="state"` would observe now, [num_envs, n], whatever this env's mode is."""

    @abstractmethod
    def get_reward(self, obs: Any, action: Any, info: Any) -> Tensor:
        """The reward [num_envs] of the current state. The arguments are ManiSkill's."""

    @abstractmethod
    def evaluate(self) -> dict[str, Tensor]:
        """`success`, and whatever else the task puts in `info`."""

    @abstractmethod
    def get_state_dict(self) -> dict[str, Any]:
        """`actors/NAME` [num_envs, 13] and `articulations/NAME` [num_envs, 13 + 2 dof], in ManiSkill's columns."""

    @abstractmethod
    def set_state_dict(self, state: Mapping[str, Any], env_idx: Any = None) -> None:
        """Set the envs `env_idx` (by default all) from a state that has one row for each of them."""

    @abstractmethod
    def _camera_names(self) -> tuple[list[str], list[str]]:
        """The cameras that are only for people, and the sensors."""

    @abstractmethod
    def _capture(self, env_idx: Tensor, names: Collection[str]) -> CameraImages:
        """The named cameras' images of the envs `env_idx`."""

    def camera_names(self, mode: str) -> list[str]:
        """The cameras that a render mode shows."""
        viewers, sensors = self._camera_names()
        return {"rgb_array": viewers, "sensors": sensors}.get(mode, viewers + sensors)

    def check_faults(self, mask: Tensor | None = None) -> Tensor:
        """Raise if a step has failed since the last check. On a CPU, `step` does this itself.

        On a GPU it waits for the device, so it also fetches `mask` (bool [num_envs]), and returns its indices.
        """
        faults, chosen = torch.stack([self.faults, self.faults if mask is None else mask]).cpu().numpy()
        self.faults.zero_()
        self.has_unread_faults = False
        if self.recovers:
            faults = self._recover_from(faults)
        raise_faults(faults)
        indices = torch.from_numpy(np.flatnonzero(chosen))
        self._fetched = None if mask is None else (indices, mask)
        return indices

    def episode_seeds(self) -> Tensor:
        """int64 [num_envs, 3]: each env's seed, its episode since that seed, and a 32-bit seed for ManiSkill.

        A seed that fits is ManiSkill's own for the first episode. The rest are hashed.
        """
        hashed = EpisodeRandom(self._seeds, self._episodes).integers(2**31)
        short = torch.where((self._episodes == 0) & (self._seeds < 2**32), self._seeds, hashed)
        return torch.stack([self._seeds, self._episodes, short], dim=1)

    def set_episode_seeds(self, seeds: Tensor, episodes: Tensor) -> None:
        """Set the first two columns of `episode_seeds`, which decide the draws of later steps and resets."""
        self._seeds.copy_(seeds)
        self._episodes.copy_(episodes)

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to carry on from here. On `mujoco_cpu` it carries on bit for bit."""
        label = snapshots.label(self.env_kwargs["env_id"], self.control_mode)
        return owned({"counters": self._counters(), "simulator": self._simulator_snapshot()}) | {"label": label}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """`snapshot` must come from an env that was made with the same arguments."""
        snapshots.check_snapshot(snapshot, self.snapshot())
        tree_map(Tensor.copy_, self._counters(), snapshot["counters"])
        self._restore_simulator(snapshot["simulator"])
        self._note_edit(self.mask_of(None))

    def edited_since(self, state_edits: int) -> Tensor:
        """bool [num_envs]: the envs whose state has been set or restored since `state_edits` had that value."""
        return self._last_edit > state_edits

    def get_state(self) -> Tensor:
        """The state dict as one tensor [num_envs, n]."""
        return flatten(self.get_state_dict())

    def set_state(self, state: Tensor, env_idx: Any = None) -> None:
        """The inverse of `get_state`."""
        self.set_state_dict(self._unflatten_state(state), env_idx)

    def render(self) -> Any:
        """uint8 [num_envs, height, width, 3], in the env's `render_mode`."""
        return self.render_envs()

    def render_envs(self, env_idx: Any = None, cameras: Collection[str] | None = None) -> Tensor:
        """As `render`, but draws only the envs `env_idx`, and from `cameras` if given: [len(env_idx), H, W, 3]."""
        if cameras is None:
            if self.render_mode is None:
                raise UsageError(f"This env has no render_mode. Pass one to make(): {', '.join(RENDER_MODES)}.")
            cameras = self.camera_names(self.render_mode)
        if not cameras:
            raise UsageError(f"There is no camera to render. This env has: {', '.join(self.camera_names('all'))}.")
        names = [check_choice("camera", name, self.camera_names("all")) for name in cameras]
        index = self.indices(env_idx)
        if len(index) > _FEW_FRAMES:
            if tuple(names) not in self._frame_bytes:
                self._frame_bytes[tuple(names)] = self._draw(index[:1], names).nbytes
            copies = 1 if len(names) == 1 else 2  # Each camera's images, and then all of them side by side.
            needs = {f"pictures of {len(index):,} envs": copies * len(index) * self._frame_bytes[tuple(names)]}
            check_fits(needs, self.device, "Draw fewer with render_envs(env_idx), or with the RenderGrid wrapper.")
        return self._draw(index, names)

    def _draw(self, env_idx: Tensor, names: list[str]) -> Tensor:
        return mosaic(list(leaves(self.pictures(env_idx, names))))

    def pictures(self, env_idx: Tensor, cameras: list[str]) -> CameraImages:
        """What `render_envs` puts side by side: uint8 [len(env_idx), H, W, 3], by camera and then by kind of image."""
        images = self._capture(env_idx, cameras)
        return {name: {kind: as_picture(kind, image) for kind, image in images[name].items()} for name in cameras}

    def indices(self, env_idx: Any) -> Tensor:
        """int64 [n] on the device, from None (all envs), a bool mask, or indices."""
        if env_idx is None:
            return torch.arange(self.num_envs, device=self.device)
        try:  # It is checked where it is: on the CPU that costs no waiting.
            index = torch.atleast_1d(torch.as_tensor(env_idx))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            index = torch.tensor([-1], device="cpu")
        if index.dtype == torch.bool and index.shape == (self.num_envs,):
            index = index.nonzero()[:, 0]
        whole = len(index) == 0 or not (index.is_floating_point() or index.dtype == torch.bool)
        if index.ndim != 1 or not whole or not _all_below(index.cpu().long().numpy(), self.num_envs):
            raise UsageError(f"env_idx must be a list of indices from 0 to {self.num_envs - 1}, got {env_idx!r}.")
        return index.to(self.device, torch.int64, non_blocking=self.device.type == "cuda")

    def distinct_indices(self, env_idx: Any) -> Tensor:
        """As `indices`, for the envs that are to get one row each of a state, or one seed each of a list."""
        index = self.indices(env_idx)
        if env_idx is not None and len(set(index.tolist())) < len(index):
            raise UsageError(f"env_idx names an env twice, so it would get two states or seeds: {env_idx!r}.")
        return index

    def mask_of(self, env_idx: Any) -> Tensor:
        """bool [num_envs] on the device, from what `indices` takes. Do not write to it."""
        if self._fetched is not None and env_idx is self._fetched[0]:  # So an auto-reset sends nothing to the device.
            return self._fetched[1]
        nothing = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return nothing.index_fill_(0, self.indices(env_idx), True)

    def update_obs_space(self, observation: Any) -> None:
        """Derive the observation spaces from a batched observation.

        It is kept as `_init_raw_obs`, from which ManiSkill's observation wrappers work out their own spaces.
        """
        self._init_raw_obs = observation
        self.single_observation_space = space_of(observation)
        self.__dict__.pop("observation_space", None)

    @functools.cached_property
    def observation_space(self) -> spaces.Space:  # type: ignore[override]
        """Built on first use: a batched `Box` of images holds four arrays as large as the batch."""
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> spaces.Space:  # type: ignore[override]
        """Batched, except that with one env it is that env's space, as in ManiSkill."""
        return self.single_action_space if self.num_envs == 1 else batch_space(self.single_action_space, self.num_envs)

    def _counters(self) -> dict[str, Tensor]:
        return {"seeds": self._seeds, "episodes": self._episodes, "elapsed_steps": self.elapsed_steps}

    def _note_edit(self, mask: Tensor) -> None:
        self.state_edits += 1
        self._last_edit.masked_fill_(mask, self.state_edits)

    def _simulator_snapshot(self) -> dict[str, Any]:
        return self.get_state_dict()

    def _restore_simulator(self, snapshot: Mapping[str, Any]) -> None:
        self.set_state_dict(snapshot)

    def _recover_from(self, faults: np.ndarray) -> np.ndarray:
        """List the envs that a reset will mend in `diverged`, and return the other faults."""
        faults = np.where(faults & int(Fault.DIVERGED), int(Fault.DIVERGED), faults)  # Diverging also fills buffers.
        overflows = faults & RECOVERABLE & ~int(Fault.DIVERGED)
        if np.count_nonzero(overflows) > max(1, _RARE_SHARE * self.num_envs) or overflows.all():
            return overflows
        if overflows.any() and not self._warned_of_overflow:
            self._warned_of_overflow = True
            print(f"An episode is cut short in {describe_first_fault(overflows)}.", file=sys.stderr)
        self.diverged = torch.from_numpy(np.flatnonzero(faults & RECOVERABLE))
        return faults & ~RECOVERABLE

    def _start_episodes(self, env_idx: Any, seed: Seed | None) -> Tensor:
        """Move these envs on to their next episode, or to the first one of `seed`. Returns them as a mask."""
        mask = self.mask_of(env_idx)
        if seed is None:
            self._episodes += mask
        else:
            is_list = isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0
            index = self.distinct_indices(env_idx) if is_list else self.indices(env_idx)
            envs = list(range(self.num_envs)) if env_idx is None else index.tolist()
            seeds = torch.zeros(self.num_envs, dtype=torch.int64, device="cpu")
            seeds[envs] = seeds.new_tensor(expand_seed(seed, envs, self.num_envs))
            self._seeds.copy_(torch.where(mask, seeds.to(self.device), self._seeds))
            self._episodes.masked_fill_(mask, 0)
            # Nothing draws from Gymnasium's generator, but its checker expects a seeded reset to set it.
            self._np_random, self._np_random_seed = gymnasium.utils.seeding.np_random(int(seeds.max()))
        self.elapsed_steps.masked_fill_(mask, 0)
        return mask

    def _checked_action(self, action: Any, space: spaces.Space) -> Tensor:
        """float32 [num_envs, action size] on the device. One env also takes an action without the batch axis.

        Several robots take a dict of actions, or the same actions side by side, which is how they are returned.
        """
        if isinstance(space, spaces.Dict):
            if not isinstance(action, Mapping):
                return self._checked_action(action, spaces.flatten_space(space))
            if action.keys() != set(space):
                raise UsageError(f"An action must have the keys {list(space)}, got {list(action)}.")
            return torch.cat([self._checked_action(action[name], part) for name, part in space.items()], dim=1)
        expected = (self.num_envs, *(space.shape or ()))
        try:
            tensor = action.detach() if isinstance(action, Tensor) else torch.from_numpy(np.array(action, np.float32))
        except (TypeError, ValueError):
            raise UsageError(f"An action must be an array of shape {list(expected)}, got {action!r}.") from None
        if tensor.shape != expected and (1, *tensor.shape) != expected:
            raise UsageError(
                f"An action for {self.num_envs} envs under {self.control_mode} must have shape {list(expected)}, "
                f"got {list(tensor.shape)}."
            )
        tensor = tensor.to(self.device, torch.float32).reshape(expected)
        finite = tensor.nan_to_num(0.0, 0.0, 0.0)
        is_bad = (finite != tensor).any(dim=1)
        if self.device.type != "cpu":
            self.faults |= is_bad  # True is `Fault.BAD_ACTION`.
        elif is_bad.any():
            envs = is_bad.nonzero()[:, 0].tolist()
            raise UsageError(f"The action holds NaN or infinity for {len(envs)} envs, first of all env {envs[0]}.")
        return finite

    def _start_state(self, option: Any) -> Any:
        """The state dict in the reset option `reset_to_env_states`."""
        if "env_states" not in check_mapping("reset_to_env_states", option):
            raise UsageError(f'reset_to_env_states must be {{"env_states": state}}, got the keys {list(option)}.')
        return self._unflatten_state(option["env_states"])

    def _unflatten_state(self, state: Any) -> Any:
        if isinstance(state, Mapping):
            return state
        layout = self.get_state_dict()
        sizes = [leaf.shape[1] for leaf in leaves(layout)]
        rows = torch.atleast_2d(torch.as_tensor(state, device=self.device))
        if rows.shape[1:] != (sum(sizes),):
            raise UsageError(f"A flat state must have {sum(sizes)} columns, got shape {list(rows.shape)}.")
        pieces = iter(rows.split(sizes, dim=1))
        return tree_map(lambda _: next(pieces), layout)


def _all_below(indices: np.ndarray, count: int) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())
