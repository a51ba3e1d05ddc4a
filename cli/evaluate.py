"""`manibench evaluate`"""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import scipy.stats
import tyro
from tqdm import tqdm

from manibench.baselines import load_policy
from manibench.baselines.evaluation.protocol import Outcome, play_episodes
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.runs.description import package_versions
from manibench.cli.table import print_table
from manibench.data.video import write_states
from manibench.envs import BatchedEnv, import_tasks, make
from manibench.envs.backends import choose_backend
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.files import atomic_path, check_writable


@dataclass(frozen=True)
class Options:
    """Measure a policy by the benchmark's protocol: whole episodes from fixed seeds, with the mean action."""

    checkpoint: tyro.conf.Positional[Path]
    """Such as runs/NAME/final_ckpt.pt."""
    episodes: int = 256
    """How many."""
    seed: int = 0
    """Another seed gives other episodes."""
    num_envs: int | None = None
    """Episodes at once: by default 256, or 8 on physx_cpu. On a CPU it does not change the result."""
    sim_backend: str = "auto"
    """mujoco_cpu, mujoco_warp, physx_cpu, physx_cuda or auto."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    import_module: str | None = None
    """A module, or a .py file, that registers your own task."""
    json: Path | None = None
    """Also write the results, with each episode's, to this file."""
    failure_videos: Path | None = None
    """A folder for videos of the episodes that never succeeded."""
    max_videos: int = 8
    """The most such videos."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    check_int("--episodes", options.episodes, 1, 10**6)
    check_int("--seed", options.seed, 0, 2**32 - 1)
    check_int("--max_videos", options.max_videos, 0)
    if options.import_module is not None:
        import_tasks(options.import_module)
    policy = load_policy(options.checkpoint)
    for path in (options.json, options.failure_videos and options.failure_videos / "episode.mp4"):
        if path is not None:
            check_writable(path)
    arguments = dict(policy.env_kwargs)
    backend = choose_backend(arguments["env_id"], options.sim_backend, options.device, arguments.get("robot_uids"))
    arguments |= {"sim_backend": backend.name, "device": backend.device}
    if backend.name.startswith("physx"):
        # A seed must decide the geometry too.
        varies = arguments["env_id"] not in TASKS or any(a.resizable for a in TASKS[arguments["env_id"]]().actors())
        arguments = for_maniskill(arguments) | {"reconfiguration_freq": int(varies)}
    default = 8 if backend.name == "physx_cpu" else 256
    num_envs = min(options.episodes, default if options.num_envs is None else check_int("--num_envs", options.num_envs))

    with make(**arguments, num_envs=num_envs) as env:
        filming = options.failure_videos is not None
        played = play_episodes(env, policy.to(env.device), options.episodes, options.seed, keep_failures=filming)
        outcomes, videos = [], 0
        for outcome in tqdm(played, total=options.episodes, unit=" episodes", disable=None):
            videos += bool(outcome.states)
            outcomes.append(outcome if videos <= options.max_videos else replace(outcome, states=[]))
        results = _results(options, env, outcomes)
    rows = [{"metric": name, **results[name]} for name in ("success_once", "success_at_end", "return")]
    print_table(f"{arguments['env_id']} on {backend.name}: {len(outcomes)} episodes, with 95 % intervals", rows)
    if results["simulator_state_in_training"] and policy.agent.spec.image_shape is not None:
        print("This policy acts on images, but the simulator's state was used to train it.")
    if results["diverged"]:
        print(f"{results['diverged']} episodes diverged, and count as failures.")
    if options.json is not None:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(options.json) as scratch:
            scratch.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    if options.failure_videos is not None:
        with make(**arguments, render_mode="all") as env:
            for number, outcome in enumerate(outcomes):
                if outcome.states:
                    env.reset(seed=outcome.seed)  # On PhysX, this is what brings back the episode's geometry.
                    write_states(path := options.failure_videos / f"episode_{number}.mp4", env, outcome.states)
                    print(f"Wrote {path}")


def _results(options: Options, env: BatchedEnv, outcomes: list[Outcome]) -> dict[str, Any]:
    checkpoint, returns = read_checkpoint(options.checkpoint), [outcome.episode_return for outcome in outcomes]
    results: dict[str, Any] = {
        "format_version": 1,
        "checkpoint": str(options.checkpoint),
        "step": checkpoint.step,
        "trained_with": checkpoint.provenance,
        "simulator_state_in_training": checkpoint.spec.image_shape is None or checkpoint.spec.privileged_size > 0,
        "env_kwargs": env.env_kwargs,
        "sim_backend": env.sim_backend,
        "task_version": env.task_version,
        "versions": package_versions(),
        "seed": options.seed,
        "diverged": sum(outcome.diverged for outcome in outcomes),
    }
    for name in ("success_once", "success_at_end"):
        test = scipy.stats.binomtest(sum(getattr(outcome, name) for outcome in outcomes), len(outcomes))
        low, high = test.proportion_ci(method="wilson")
        results[name] = {"mean": float(test.statistic), "low": float(low), "high": float(high)}
    mean = statistics.fmean(returns)
    margin = float(scipy.stats.t.ppf(0.975, len(returns) - 1) * scipy.stats.sem(returns)) if returns[1:] else None
    results["return"] = {"mean": mean, "low": None, "high": None}
    results["return"] |= {} if margin is None else {"low": mean - margin, "high": mean + margin}
    each = ({"seed": o.seed, "success_once": o.success_once, "success_at_end": o.success_at_end} for o in outcomes)
    return results | {"episodes": [row | {"return": value} for row, value in zip(each, returns, strict=True)]}
