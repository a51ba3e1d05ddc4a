"""PPO, from top to bottom."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.objective import advantages
from manibench.baselines.algorithms.ppo.rollout import Collector
from manibench.baselines.algorithms.ppo.training_state import TrainingState
from manibench.baselines.algorithms.ppo.update import ExtraLoss, Learner
from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, MakeAgent
from manibench.baselines.networks.keypoints import Keypoints
from manibench.baselines.networks.layers import SeparateCriticAgent
from manibench.baselines.networks.tuned import KeypointAgent
from manibench.baselines.policies.checkpoints import Checkpoint, load_weights, read_checkpoint
from manibench.baselines.policies.policy import Policy
from manibench.baselines.runs import description, devices, run_files
from manibench.baselines.runs.environments import (
    AgentInputs,
    action_bounds,
    agent_spec,
    check_memory,
    make_env,
    start_training_env,
)
from manibench.baselines.runs.interrupts import interruptible
from manibench.baselines.runs.reporting import Reporter, iteration_metrics, summary
from manibench.baselines.runs.resuming import check_same_experiment, checkpoint_to_resume
from manibench.baselines.runs.schedule import is_good_enough
from manibench.envs import SimulationError, UsageError


@dataclass(frozen=True)
class Result:
    folder: Path
    """The run's folder; with `evaluate`, the checkpoint's."""
    policy: Policy
    metrics: dict[str, float]
    """The final evaluation's, such as `success_once`."""


def train(config: Config, *, make_agent: MakeAgent = default_agent, extra_loss: ExtraLoss | None = None) -> Result:
    """Train a policy, or with `config.evaluate` only evaluate one.

    Args:
        config: from `configure` or `parse_args`.
        make_agent: builds your own `Agent` from an `AgentSpec`.
        extra_loss: `(agent, minibatch, prediction)` to a scalar that is added to PPO's loss.
    """
    leads = ranks.index() == 0
    if leads and not config.evaluate:
        run_files.check_run_name(config)
    resumed = checkpoint_to_resume(config)
    robots = config.env_kwargs.get("robot_uids")
    backend, device = devices.place(config.env_id, config.sim_backend, config.cuda, config.device, robots)
    if config.cudagraphs and device.type != "cuda":
        raise UsageError("--cudagraphs needs the networks on a GPU, and this run has them on the CPU.")
    with contextlib.ExitStack() as stack:
        check_signals = stack.enter_context(interruptible())
        for context in (devices.memory_advice(config), devices.torch_settings(config, device), ranks.joined(device)):
            stack.enter_context(context)
        num_eval_envs = config.num_eval_envs if leads else 1  # Other ranks only read its spaces.
        eval_env = stack.enter_context(make_env(config, backend, num_eval_envs, config.eval_reconfiguration_freq))
        policy = _initial_policy(config, eval_env, make_agent, device, resumed)
        if config.evaluate:
            return _evaluate_checkpoint(config, eval_env, policy)

        if config.stop_at_success is not None and "success" not in eval_env.base_env.evaluate():
            raise UsageError(f"{config.env_id} does not define success, so --stop_at_success would never stop it.")
        check_memory(policy.agent.spec, config, device)
        num_envs, first = config.num_envs // ranks.count(), resumed[1].step // config.batch_size if resumed else 0
        env = stack.enter_context(make_env(config, backend, num_envs, config.reconfiguration_freq))
        folder = ranks.gather(stack.enter_context(run_files.claimed_folder(config)) if leads else Path())[0]
        vector_env, observation = start_training_env(env, config, folder, first)
        stack.callback(vector_env.close)
        generator = torch.Generator(device).manual_seed(config.seed + 1_000_003 * ranks.index())
        # A user's network or loss may read anything, and may tie the critic to the actor.
        all_ours = make_agent is default_agent and extra_loss is None
        keep_images = not (all_ours and isinstance(policy.agent, KeypointAgent))
        collector = Collector(vector_env, policy.agent, observation, generator, keep_images)
        critic_thread = None
        if all_ours and _critic_can_learn_beside_actor(policy.agent, config):
            critic_thread = stack.enter_context(devices.helper_thread())
        state = TrainingState(collector, Learner(policy.agent, config, generator, extra_loss, critic_thread), generator)
        if resumed:
            state.restore(*resumed)
        reporter = stack.enter_context(Reporter(config, folder, eval_env, policy, first)) if leads else None
        metrics = ranks.gather(_learn(config, first, state, reporter, check_signals))[0]
    return Result(folder, policy, metrics)


def _critic_can_learn_beside_actor(agent: Agent, config: Config) -> bool:
    spare_core = torch.get_num_threads() == 1 and devices.cpu_threads(config) > 1
    on_cpu = agent.actor_logstd.device.type == "cpu"
    return isinstance(agent, SeparateCriticAgent) and on_cpu and spare_core and not config.compile


def _learn(
    config: Config, first: int, state: TrainingState, reporter: Reporter | None, check_signals: Callable[[], None]
) -> dict[str, float]:
    """Returns the final evaluation's metrics."""
    for done in itertools.count(first):
        snapshot = state.snapshot()
        check_signals()
        evaluation = reporter.between_iterations(done, snapshot) if reporter else {}
        if config.stop_at_success is not None:
            evaluation = ranks.gather(evaluation)[0]
        if done == config.num_iterations or is_good_enough(evaluation, config.stop_at_success):
            break
        state.learner.schedule(done / config.num_iterations)
        if done * config.batch_size >= (config.partial_reset_until or math.inf):
            state.collector.env.ignore_terminations = True

        started = time.perf_counter()
        rollout = state.collector.collect(config.num_steps)
        collected = time.perf_counter()
        estimates = advantages(
            rollout.rewards * config.reward_scale,
            rollout.values,
            rollout.next_values,
            rollout.dones,
            config.gamma,
            config.gae_lambda,
            config.finite_horizon_gae,
        )
        metrics = iteration_metrics(rollout, state.learner.update(rollout, estimates))
        _check_finite(metrics, done + 1)
        if reporter:
            rate = state.learner.optimizer.learning_rate
            reporter.log_iteration(done + 1, metrics, rate, collected - started, time.perf_counter() - collected)
    return evaluation


def _check_finite(metrics: dict[str, float], iteration: int) -> None:
    losses = (tag for tag in metrics if tag.startswith("losses/") and tag != "losses/explained_variance")
    if bad := [tag for tag in losses if not math.isfinite(metrics[tag])]:
        raise SimulationError(
            f"Training stopped in iteration {iteration}, as {', '.join(bad)} stopped being finite. The checkpoints are "
            "from before that. Check your own network or loss, if any, or lower --learning_rate."
        )


def _initial_policy(
    config: Config,
    env: AgentInputs,
    make_agent: MakeAgent,
    device: torch.device,
    resumed: tuple[Path, Checkpoint] | None,
) -> Policy:
    spec, start = agent_spec(env, config), resumed
    if resumed is not None:
        check_same_experiment(resumed[0], resumed[1].provenance, description.provenance(config, env.base_env))
    elif config.checkpoint is not None:
        start = Path(config.checkpoint), read_checkpoint(config.checkpoint)
    if start is not None:
        of_its_release = ("gripper_velocities", "variance_floor", "encoder", "depth_channels")
        spec = replace(spec, **{name: getattr(start[1].spec, name) for name in of_its_release})
    agent = make_agent(spec).to(device)
    for module in agent.modules():
        if isinstance(module, Keypoints):
            module.num_threads = devices.cpu_threads(config)
    if start is not None:
        load_weights(agent, start[1], start[0])
    ranks.copy_from_first(agent)
    env_kwargs = {name: value for name, value in env.base_env.env_kwargs.items() if name != "reconfiguration_freq"}
    return Policy(agent, action_bounds(env.base_env), env_kwargs)


def _evaluate_checkpoint(config: Config, env: AgentInputs, policy: Policy) -> Result:
    folder = Path(str(config.checkpoint)).parent
    with contextlib.closing(Evaluator(env, config, folder / "test_videos")) as evaluator:
        metrics, video = evaluator(policy)
    print(f"{config.env_id} on {env.base_env.sim_backend}: {summary(metrics)}" + (f"\nVideo: {video}" if video else ""))
    return Result(folder, policy, metrics)
