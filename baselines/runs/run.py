"""What a run of any algorithm starts with: its devices, its method, an env to evaluate in, and a policy."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.networks.agent import AgentSpec
from manibench.baselines.networks.keypoints import Keypoints
from manibench.baselines.policies.checkpoints import Checkpoint, read_checkpoint
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.policies.loading import as_trained, load_weights, with_recorded_parts
from manibench.baselines.policies.method import Method, Parts, parts_of
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.pretrained import output_beside
from manibench.baselines.policies.record import MethodRecord, check_wrappers, record_of
from manibench.baselines.runs import devices, run_files
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.description import summary
from manibench.baselines.runs.environments import make_env
from manibench.baselines.runs.interrupts import Signals, interruptible
from manibench.baselines.runs.resuming import (
    check_same_backend,
    check_same_method,
    checkpoint_to_resume,
    parts_to_resume,
)
from manibench.envs import UsageError, import_tasks
from manibench.envs.core.backend import Backend


@dataclass(frozen=True)
class Result:
    """What `train` returns."""

    folder: Path
    """The run's folder; with `evaluate`, the checkpoint's."""
    policy: Policy
    metrics: dict[str, float]
    """The final evaluation's, such as `success_once`."""


@dataclass(frozen=True)
class Run:
    backend: Backend
    device: torch.device
    """The networks'."""
    parts: Parts
    record: MethodRecord
    eval_env: AgentInputs
    policy: Policy
    resumed: tuple[Path, Checkpoint] | None
    signals: Signals
    """Look between iterations whether one has been `caught`."""


def given_parts(config: RunConfig, method: Method | type[Method] | None, **functions: Any) -> Parts:
    """What the user passed to `train`. The method that a `--checkpoint` was trained with starts from its flags."""
    flags = config.own_flags
    if isinstance(method, type) and config.checkpoint is not None and not config.is_resumed:
        record = read_checkpoint(config.checkpoint).method
        if record.method_class == method.__name__:
            flags = record.flags | flags
    parts = parts_of(method, flags, **functions)
    config.check_own_flags(parts.flags)
    return parts


@contextlib.contextmanager
def started(config: RunConfig, given: Parts, check_memory: Callable[[AgentSpec, torch.device], None]) -> Iterator[Run]:
    """Everything is checked here that can be before the run's folder is touched."""
    if config.import_module is not None:
        import_tasks(config.import_module)
    leads = ranks.index() == 0
    if leads and not config.evaluate:
        run_files.check_run_name(config)
    resumed = start = checkpoint_to_resume(config)
    parts = parts_to_resume(config, given)
    if resumed is None and config.checkpoint is not None:
        start = Path(config.checkpoint), read_checkpoint(config.checkpoint)
    if start is not None:
        parts = with_recorded_parts(parts, start[1], start[0])
    if config.own_flags and parts.class_name is None:
        raise UsageError(f"The settings have the flags {', '.join(config.own_flags)}, so pass their method to train.")
    robots = config.env_kwargs.get("robot_uids")
    backend, device = devices.choose_devices(config.env_id, config.sim_backend, config.cuda, config.device, robots)

    reconfiguration_freq = config.eval_reconfiguration_freq
    if backend.name == "physx_cuda" and config.eval_partial_reset and reconfiguration_freq != 0:
        if "eval_reconfiguration_freq" in config.given_flags:
            raise UsageError(
                "physx_cuda rebuilds all its scenes together or not at all, so --eval_partial_reset needs "
                "--eval_reconfiguration_freq 0."
            )
        reconfiguration_freq = 0

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(interruptible())
        stack.enter_context(devices.torch_settings(config, config.seed, device))
        stack.enter_context(ranks.joined(device))
        num_envs = config.num_eval_envs if leads else 1  # Other ranks only read its spaces.
        env = stack.enter_context(make_env(config, backend, num_envs, reconfiguration_freq, parts.wrap))
        if config.stop_at_success is not None and "success" not in env.base_env.evaluate():
            raise UsageError(f"{config.env_id} does not define success, so --stop_at_success would never stop it.")
        if resumed is not None:
            check_same_backend(resumed[0], resumed[1].provenance, env.base_env)
        if leads and (steps := config.num_eval_steps or math.inf) < (limit := env.base_env.max_episode_steps):
            print(
                f"Warning: --num_eval_steps {steps} is shorter than an episode of {limit} steps, so evaluations score "
                "unfinished episodes, and cannot be compared with others.",
                file=sys.stderr,
            )
        spec = _new_spec(config, env)
        check_memory(spec, device)
        policy = _initial_policy(config, env, parts, device, spec if start is None else as_trained(spec, start[1]))
        record = record_of(config.algorithm, config.method, parts, policy.agent, env.env)
        check_same_method(config, record)
        if start is not None:
            if config.evaluate:
                check_wrappers(start[1].method, record.wrappers, start[0])
            load_weights(policy.agent, start[1], start[0])
        ranks.copy_from_first(policy.agent)
        yield Run(backend, device, parts, record, env, policy, resumed, signals)


def evaluate_checkpoint(config: RunConfig, run: Run) -> Result:
    """`--evaluate`. As ManiSkill's scripts do, it writes a video and a trajectory beside the checkpoint."""
    folder = output_beside(str(config.checkpoint)).parent
    evaluator = Evaluator(run.eval_env, config, config.seed, folder / "test_videos", save_trajectory=True)
    with contextlib.closing(evaluator):
        metrics, video = evaluator(run.policy)
    print(f"{config.env_id} on {run.backend.name}: {summary(metrics)}")
    if video is not None:
        print(f"Video: {video}")
    return Result(folder, run.policy, metrics)


def _new_spec(config: RunConfig, env: AgentInputs) -> AgentSpec:
    spec = replace(env.agent_spec(config.preset, config.include_state), gated_actor=config.demos is not None)
    if not config.relative_poses:
        return spec
    spec = env.with_relative_poses(spec)
    if not spec.pose_columns and "relative_poses" in config.given_flags:
        raise UsageError(
            "--relative_poses needs a MuJoCo backend, no wrapper that may change the observations, and an observation "
            "of 7 numbers whose name ends in _pose."
        )
    return spec


def _initial_policy(config: RunConfig, env: AgentInputs, parts: Parts, device: torch.device, spec: AgentSpec) -> Policy:
    agent = parts.make_agent(spec).to(device)
    for module in agent.modules():
        if isinstance(module, Keypoints):
            module.num_threads = devices.cpu_threads(config)
    env_kwargs = {name: value for name, value in env.base_env.env_kwargs.items() if name != "reconfiguration_freq"}
    return Policy(agent, action_bounds(env), env_kwargs, parts.wrap)
