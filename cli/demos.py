"""`manibench demos`"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from tqdm import tqdm

from manibench.baselines.evaluation.episodes import Act, Player
from manibench.baselines.policies.method import Wrap
from manibench.cli.actors import choose_actor
from manibench.cli.options import NewEpisodeOptions, TaskId
from manibench.cli.recording import envs_that_fit, observation_arguments
from manibench.data.trajectories.writer import check_new_trajectory
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.tensors import merged
from manibench.wrappers import RecordEpisode
from manibench.wrappers.base import BatchedWrapper

_MOST_TRIES_PER_SUCCESS, _FEWEST_TRIES = 50, 200


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Record successful episodes of the scripted expert, or of a checkpoint, in ManiSkill's trajectory format."""

    task: TaskId = None
    """By default, the checkpoint's."""
    count: int = 100
    """How many. Each ends at its first success."""
    checkpoint: Path | None = None
    """A policy to act in place of the expert. It decides the observations and the control mode."""
    output: Path | None = None
    """By default, demos/TASK/trajectory.OBS_MODE.CONTROL_MODE.h5."""
    obs_mode: str | None = None
    """By default, state."""
    control_mode: str | None = None
    """By default, the robot's first, such as pd_joint_delta_pos."""
    image_size: int | None = None
    """Width and height of the cameras."""
    seed: int = 0
    """Another seed gives other episodes."""
    num_envs: int | None = None
    """Episodes at once. By default 256, or as many as memory allows."""
    sim_backend: str = "auto"
    """The expert needs mujoco_cpu or mujoco_warp."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    check_int("--count", options.count, 1, 10**6)
    check_int("--seed", options.seed, 0, 2**32 - 1)
    if options.import_module is not None:
        import_tasks(options.import_module)
    actor = choose_actor(options.task, options.checkpoint)
    if options.checkpoint is not None and (options.obs_mode or options.control_mode or options.image_size):
        raise UsageError(
            "A checkpoint has its own observations and control mode. Convert them with `manibench replay`."
        )
    arguments = merged(actor.env_kwargs, options.task_changes())
    arguments = observation_arguments(arguments, options.obs_mode, options.control_mode, options.image_size)
    arguments |= {"sim_backend": options.sim_backend} | options.machine()
    with make(**arguments, num_envs=envs_that_fit(arguments, options.num_envs, options.count)) as env:
        act, name = actor.build(env), f"trajectory.{env.obs_mode}.{env.control_mode}.h5"
        check_new_trajectory(output := options.output or Path("demos", arguments["env_id"], name))
        source: dict[str, Any] = {"source_type": "motionplanning", "source_desc": "manibench's scripted expert"}
        if options.checkpoint is not None:
            source = {"source_type": "rl", "source_desc": f"The policy {options.checkpoint}"}
        saving: dict[str, Any] = {"save_trajectory": True, "save_video": False, "save_on_reset": False}
        with RecordEpisode(env, output.parent, trajectory_name=output.stem, **saving, **source) as recorder:
            failures = _collect(recorder, act, actor.wrap, options.count, options.seed)
    print(f"Wrote {options.count:,} episodes to {output}. {failures:,} more failed, and were left out.")


class _SuccessSaver(BatchedWrapper):
    """Saves each running episode at its first success. It lies beneath the policy's wrappers, and sees every step."""

    def __init__(self, recorder: RecordEpisode) -> None:
        super().__init__(recorder)
        self._recorder = recorder
        self.running = torch.ones(self.num_envs, dtype=torch.bool)
        self.ended = torch.zeros_like(self.running)
        """The envs that wait for a reset."""
        self.saved = 0
        self.failed = 0

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _, _, terminated, truncated, info = result = super().step(action)
        ended = (terminated | truncated).cpu()
        if ended.any():
            solved = info["success"].cpu() & self.running
            self._recorder.flush_trajectory(env_idxs_to_flush=solved)
            self.saved += int(solved.sum())
            self.failed += int((ended & self.running & ~solved).sum())
            self.running &= ~ended
            self.ended |= ended
        return result


def _collect(recorder: RecordEpisode, act: Act, wrap: Wrap, count: int, seed: int) -> int:
    """Returns how many failed. Every episode that starts is finished, or the short ones would be favoured."""
    seeds = (seed + i * SEED_STRIDE for i in itertools.count())
    saver = _SuccessSaver(recorder)
    player = Player(wrap(saver), act)
    player.reset(seed=list(itertools.islice(seeds, saver.num_envs)))
    with tqdm(total=count, unit=" episodes") as progress:
        for _ in player.steps():
            progress.update(saver.saved - progress.n)
            if saver.saved >= count:
                break
            if saver.failed >= _FEWEST_TRIES + _MOST_TRIES_PER_SUCCESS * saver.saved:
                raise UsageError(
                    f"Only {saver.saved} of {saver.saved + saver.failed} episodes succeeded. They are in "
                    f"{recorder.trajectory_path}."
                )
            if saver.ended.any():
                starting = (~saver.running).nonzero()[: count - saver.saved - int(saver.running.sum()), 0]
                saver.running[starting] = True
                # The rest have nothing left to do. They are reset too, and are not recorded.
                chosen = saver.ended.index_fill(0, starting, True).nonzero()[:, 0].tolist()
                saver.ended.fill_(False)
                fresh = [next(seeds) if saver.running[i] else seed for i in chosen]
                player.reset(seed=fresh, options={"env_idx": chosen, "reuse_images": True})
    return saver.failed
