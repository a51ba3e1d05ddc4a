"""From a checkpoint to a policy, with the method that it was trained with."""

import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import torch

from manibench.baselines.migrations import UNRECORDED
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec, MakeAgent
from manibench.baselines.policies.checkpoints import Checkpoint, read_checkpoint
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.policies.method import Method, Wrap, as_method, build_agent, unwrapped, with_functions
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.record import (
    HOW_TO_SUPPLY,
    MethodRecord,
    builds_agent,
    check_wrappers,
    describe_wrappers,
    find_method,
    own_network,
)
from manibench.envs import make
from manibench.envs.backends import parse_device
from manibench.envs.rendering.rig import LIGHTING_VERSION
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import UsageError

FilePath = str | os.PathLike[str]


def load_policy(
    path: FilePath,
    device: str | torch.device = "cpu",
    *,
    make_agent: MakeAgent = default_agent,
    method: Method | type[Method] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Policy:
    """Load a checkpoint from any device, or one of the `pretrained_policies`, such as "pretrained:PickCube-v1".

    One that has your own network or wrappers needs your code: pass it here, or first call `import_tasks` on the
    module that defines it.

    Args:
        make_agent: as given to `train`.
        method: as given to `train`. A class gets its flags from the checkpoint.
        env_kwargs: only for ManiSkill's bare checkpoints, which do not name their task: the arguments of `make`,
            such as `{"env_id": "PushCube-v1"}`. The control mode is `pd_joint_delta_pos` unless they give another.
    """
    device = parse_device(device)
    checkpoint = read_checkpoint(path)
    if not checkpoint.describes_env:
        checkpoint = _with_task(checkpoint, path, env_kwargs)
    elif env_kwargs is not None:
        raise UsageError(f"{path} names its own task, so it takes no env_kwargs.")
    record = checkpoint.method
    flags = record.flags if isinstance(method, type) and method.__name__ == record.method_class else {}
    whole = with_recorded_parts(as_method(method, flags, make_agent=make_agent), checkpoint, path)
    with torch.random.fork_rng(devices=[]):  # Layers draw their first weights from the global generator.
        agent = build_agent(whole, checkpoint.spec)
    load_weights(agent, checkpoint, path)
    wrap = functools.partial(_wrap_as_recorded, whole.wrap, record, path) if whole.replacement("wrap") else unwrapped
    policy = Policy(agent.to(device), checkpoint.action_bounds, checkpoint.env_kwargs, wrap)
    policy.wrapper_states = checkpoint.wrapper_states
    policy.is_from_physx = checkpoint.is_from_physx
    policy.source = os.fspath(path)
    return policy.eval()


def with_recorded_parts(given: Method, checkpoint: Checkpoint, path: FilePath) -> Method:
    """Fill in what the policy needs and the user did not give. Raise if the checkpoint's cannot be found."""
    record, found = checkpoint.method, find_method(checkpoint.method)
    method = found if given.is_plain else given
    if not builds_agent(method) and builds_agent(found):
        method = with_functions(method, make_agent=found.make_agent)
    missing = (part for part in ("wrap", "distribution") if not method.replacement(part))
    method = with_functions(method, **{part: found.replacement(part) for part in missing})
    if record.wrappers and not method.replacement("wrap"):
        names = ", ".join(wrapper["name"] for wrapper in record.wrappers)
        raise UsageError(f"{path} was trained with the wrappers of {record.method_class}: {names}. {HOW_TO_SUPPLY}")
    if record.distribution and not method.replacement("distribution"):
        raise UsageError(f"{path} was trained with {record.distribution}. {HOW_TO_SUPPLY}")
    if not builds_agent(given) and checkpoint.format_version > 0:
        with torch.random.fork_rng(devices=[]):
            agent = method.make_agent(checkpoint.spec)
        same_layers = record.network in (UNRECORDED, own_network(agent))
        if type(agent).__name__ != checkpoint.agent_class or not same_layers:
            raise UsageError(
                f"The checkpoint {path} holds a {checkpoint.agent_class} of your own, which this "
                f"{type(agent).__name__} is not. {HOW_TO_SUPPLY}"
            )
    return method


def load_weights(agent: Agent, checkpoint: Checkpoint, path: FilePath) -> None:
    """Raise unless the checkpoint was made by this kind of agent, for these inputs."""
    if checkpoint.describes_env and agent.spec != checkpoint.spec:
        raise UsageError(f"The checkpoint {path} was trained for {checkpoint.spec}, but this run has {agent.spec}.")
    try:
        agent.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        bare = checkpoint.format_version == 0
        advice = "Give the --env_id and --control_mode" if bare else "Pass the make_agent"
        raise UsageError(
            f"The checkpoint {path} holds a {checkpoint.agent_class}, whose weights do not fit this "
            f"{type(agent).__name__}. {advice} that it was trained with."
        ) from error
    for change in _changes_since(checkpoint):
        print(f"Since {path} was saved, {change}. Its results may differ.", file=sys.stderr)


def _changes_since(checkpoint: Checkpoint) -> list[str]:
    then, env_id = checkpoint.provenance, checkpoint.env_kwargs.get("env_id")
    backend, changes = str(then.get("sim_backend")), []
    if backend.startswith("mujoco") and env_id in TASKS and then.get("task_version") != TASKS[env_id].version:
        changes.append(f"{env_id} has changed from version {then.get('task_version')} to {TASKS[env_id].version}")
    sees_colours = "rgb" in checkpoint.env_kwargs.get("obs_mode", "") and checkpoint.format_version > 0
    if sees_colours and backend != "physx_cuda" and then["lighting_version"] != LIGHTING_VERSION:
        changes.append("the cameras' lighting has changed")
    return changes


def as_trained(spec: AgentSpec, checkpoint: Checkpoint) -> AgentSpec:
    """`spec`, with the choices of the release that wrote the checkpoint."""
    names = (
        "gripper_velocities", "variance_floor", "encoder", "depth_channels", "faintest_contrast", "keypoints_by_colour",
        "gated_actor", "pose_columns", "point_columns", "two_way_actions",
    )  # fmt: skip
    return replace(spec, **{name: getattr(checkpoint.spec, name) for name in names})


def _wrap_as_recorded(wrap: Wrap, record: MethodRecord, path: FilePath, env: gymnasium.Env) -> gymnasium.Env:
    wrapped = wrap(env)
    check_wrappers(record, describe_wrappers(wrapped, around=env), path)
    return wrapped


def _with_task(bare: Checkpoint, path: FilePath, env_kwargs: Mapping[str, Any] | None) -> Checkpoint:
    if env_kwargs is None or "env_id" not in env_kwargs:
        raise UsageError(
            f"{path} is a bare ManiSkill state dict, which does not name its task. Give --env_id to `manibench "
            "evaluate` or to a PPO script, or pass env_kwargs={'env_id': ...} to load_policy."
        )
    arguments: dict[str, Any] = {"control_mode": "pd_joint_delta_pos", **bare.env_kwargs, **env_kwargs}
    if arguments["obs_mode"] != bare.env_kwargs["obs_mode"]:
        raise UsageError(f"{path} was trained with obs_mode {bare.env_kwargs['obs_mode']!r}.")
    with make(**arguments, device="cpu") as env:
        spec = AgentInputs(env).agent_spec("maniskill", bare.spec.include_state)
    agent_class = "ManiSkillStateAgent" if spec.image_shape is None else "ManiSkillRgbAgent"
    return replace(
        bare, spec=spec, agent_class=agent_class, env_kwargs=env.env_kwargs, action_bounds=action_bounds(env)
    )
