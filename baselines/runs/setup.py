"""What a run of any algorithm starts with: its method, its devices, an env to evaluate in, and a policy.

Everything is checked here that can be before the run's folder is touched.
"""

import contextlib
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.networks.agent import AgentSpec
from manibench.baselines.networks.features import encoder_name
from manibench.baselines.networks.keypoints import Keypoints
from manibench.baselines.policies.checkpoints import Checkpoint, read_checkpoint
from manibench.baselines.policies.conversion import with_critic
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.policies.loading import as_trained, load_weights, with_recorded_parts
from manibench.baselines.policies.method import (
    LEARNING_PARTS,
    ActionChunks,
    Method,
    as_method,
    build_agent,
    flag_values,
)
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.record import MethodRecord, check_wrappers, record_of
from manibench.baselines.runs import devices, resuming, run_files
from manibench.baselines.runs.code_record import Code, Namespace, code_behind, script_name
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.environments import make_env
from manibench.baselines.runs.idle_flags import idle_flag_warnings
from manibench.envs import UsageError, import_tasks
from manibench.envs.core.backend import Backend
from manibench.envs.utils.memory import check_fits
from manibench.wrappers.base import wrappers_of


@dataclass(frozen=True)
class Setup:
    config: RunConfig
    backend: Backend
    device: torch.device
    """The networks'."""
    method: Method
    record: MethodRecord
    code: Code
    eval_env: AgentInputs
    policy: Policy
    start: Checkpoint | None
    """Where the weights come from, if they are not new."""
    resumed_from: Path | None
    """Its file, if the run is resumed."""

    def make_env(self, num_envs: int, reconfiguration_freq: int | None = None) -> AgentInputs:
        """Another env like `eval_env`."""
        spec = self.policy.agent.spec
        return make_env(self.config, self.backend, num_envs, reconfiguration_freq, self.method.wrap, spec)


def given_method(config: RunConfig, method: Method | type[Method] | None, functions: dict[str, Any]) -> Method:
    """What the user passed to `started`. The method that a `--checkpoint` was trained with starts from its flags."""
    flags = config.own_flags
    if isinstance(method, type) and config.checkpoint is not None and not config.is_resumed:
        record = read_checkpoint(config.checkpoint).method
        if record.method_class == method.__name__:
            flags = record.flags | flags
    given = as_method(method, flags, **functions)
    config.check_own_flags(flag_values(given))
    for name in LEARNING_PARTS:
        if given.replacement(name) and name not in config.method_parts and not config.evaluate:
            raise UsageError(f"{config.algorithm} would not use the method's {name}. Take it out.")
    return given


def set_up(config: RunConfig, given: Method, script: Namespace, stack: contextlib.ExitStack) -> Setup:
    """What must be closed or put back as the run ends goes on `stack`."""
    if config.import_module is not None:
        import_tasks(config.import_module)
    leads = ranks.index() == 0
    if leads and not config.evaluate:
        run_files.check_run_name(config)
    resumed_from, start = resuming.checkpoint_to_resume(config) or (None, None)
    method, source = resuming.method_to_resume(config, given), resumed_from or Path(str(config.checkpoint))
    if start is None and config.checkpoint is not None:
        start = read_checkpoint(source)
        if not config.evaluate and not isinstance(method, ActionChunks):
            start = with_critic(start)
    if start is not None:
        method = with_recorded_parts(method, start, source)
    if config.own_flags and type(method) is Method:
        raise UsageError(f"The settings have the flags {', '.join(config.own_flags)}, so pass their method to train.")
    robots = config.env_kwargs.get("robot_uids")
    backend, device = devices.choose_devices(config.env_id, config.sim_backend, config.cuda, config.device, robots)

    # The preset's one thread suits its own small networks, and would starve a user's convolutions.
    wants_threads = method.replacement("make_encoder") and "torch_threads" not in config.given_flags
    machine = replace(config, torch_threads=None) if wants_threads and config.obs_mode == "rgb" else config
    stack.enter_context(devices.torch_settings(machine, config.seed, device))
    stack.enter_context(ranks.joined(device))
    num_envs = config.num_eval_envs if leads else 1  # Other ranks only read its spaces.
    frequency = _eval_reconfiguration_freq(config, backend)
    trained_for = start.spec if start else None
    env = stack.enter_context(make_env(config, backend, num_envs, frequency, method.wrap, trained_for))
    _check_evaluation(config, env)
    for warning in idle_flag_warnings(config, device) if leads else ():
        print(warning, file=sys.stderr)
    if resumed_from is not None and start is not None:
        resuming.check_same_backend(resumed_from, start.provenance, env.base_env)

    spec = new_spec(config, env)
    for name, needs in unmet_flags(config, spec, method).items():
        if name in config.given_flags:
            raise UsageError(f"--{name} needs {needs}.")
    _check_network_fits(config, spec, device)
    policy = _initial_policy(config, env, method, device, spec if start is None else as_trained(spec, start))
    if "encoder" in config.given_flags and config.encoder not in (None, encoder_name(policy.agent)):
        raise UsageError("The method has its own network or encoder, so leave out --encoder.")
    record = record_of(config.algorithm, config.method, script_name(script), method, policy.agent, env.env)
    resuming.check_same_method(config, record)
    if start is not None:
        if config.evaluate:
            check_wrappers(start.method, record.wrappers, source)
        load_weights(policy.agent, start, source)
        policy.wrapper_states = start.wrapper_states if start.method.wrappers == record.wrappers else {}
    ranks.copy_from_first(policy.agent)
    task = getattr(env.base_env, "task", env.base_env)
    parts = [config, task, method, *method.replacements().values(), *policy.agent.modules(), *wrappers_of(env)]
    return Setup(config, backend, device, method, record, code_behind(script, parts), env, policy, start, resumed_from)


def _eval_reconfiguration_freq(config: RunConfig, backend: Backend) -> int | None:
    if backend.name != "physx_cuda" or not config.eval_partial_reset:
        return config.eval_reconfiguration_freq
    if config.eval_reconfiguration_freq != 0 and "eval_reconfiguration_freq" in config.given_flags:
        raise UsageError(
            "physx_cuda rebuilds all its scenes together or not at all, so --eval_partial_reset needs "
            "--eval_reconfiguration_freq 0."
        )
    return 0


def _check_evaluation(config: RunConfig, env: AgentInputs) -> None:
    if config.stop_at_success is not None and "success" not in env.base_env.evaluate():
        raise UsageError(f"{config.env_id} does not define success, so --stop_at_success would never stop it.")
    if ranks.index() == 0 and (steps := config.num_eval_steps or math.inf) < (limit := env.base_env.max_episode_steps):
        print(
            f"Warning: --num_eval_steps {steps} is shorter than an episode of {limit} steps, so evaluations score "
            "unfinished episodes, and cannot be compared with others.",
            file=sys.stderr,
        )


def new_spec(config: RunConfig, env: AgentInputs) -> AgentSpec:
    spec = replace(env.agent_spec(config.preset, config.include_state), gated_actor=config.demos is not None)
    spec = replace(spec, encoder=config.encoder or spec.encoder)
    if config.relative_poses:
        spec = env.with_relative_poses(spec)
    if config.two_way_gripper:
        spec = env.with_two_way_grippers(spec)
    return spec


def unmet_flags(config: RunConfig, spec: AgentSpec, method: Method) -> dict[str, str]:
    """The flags that are on and cannot apply, each with what it needs. A user's is refused, and a preset's left out."""
    unmet = {}
    if config.relative_poses and not spec.pose_columns:
        unmet["relative_poses"] = (
            "a MuJoCo backend, no wrapper that changes the observations, and an observation of 7 numbers whose name "
            "ends in _pose"
        )
    if config.two_way_gripper and not spec.two_way_actions:
        unmet["two_way_gripper"] = (
            "a MuJoCo backend, no wrapper that changes the action space, and a gripper whose opening one number sets"
        )
    elif config.two_way_gripper and method.replacement("distribution"):
        unmet["two_way_gripper"] = "a method without its own distribution"
    return unmet


def _check_network_fits(config: RunConfig, spec: AgentSpec, device: torch.device) -> None:
    if spec.image_shape is not None and (config.preset != "tuned" or config.privileged or config.encoder == "nature"):
        # The first dense layer has up to 256 weights for each pixel. Training adds gradients, two moments and a copy.
        height, width, _ = spec.image_shape
        needed = 4 * 256 * height * width * (2 if config.evaluate else 7)
        check_fits({"the network": needed}, device, config.memory_advice)


def _initial_policy(
    config: RunConfig, env: AgentInputs, method: Method, device: torch.device, spec: AgentSpec
) -> Policy:
    agent = build_agent(method, spec).to(device)
    for module in agent.modules():
        if isinstance(module, Keypoints):
            module.num_threads = devices.cpu_threads(config)
    env_kwargs = {name: value for name, value in env.base_env.env_kwargs.items() if name != "reconfiguration_freq"}
    return Policy(agent, action_bounds(env), env_kwargs, method.wrap)
