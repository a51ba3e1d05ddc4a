"""PPO, from top to bottom."""

import contextlib
import itertools
import math
import time
from pathlib import Path
from typing import Any

import torch

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.imitation import clone
from manibench.baselines.algorithms.ppo.introduction import introduction, why_no_update_graph
from manibench.baselines.algorithms.ppo.losses import ExtraLoss
from manibench.baselines.algorithms.ppo.metrics import iteration_metrics, method_metrics
from manibench.baselines.algorithms.ppo.objective import advantages
from manibench.baselines.algorithms.ppo.presets import PRESET_VERSIONS
from manibench.baselines.algorithms.ppo.rollout import Collector
from manibench.baselines.algorithms.ppo.training_env import (
    check_memory,
    go_on_past_success,
    smaller_flags,
    start_training_env,
)
from manibench.baselines.algorithms.ppo.training_state import TrainingState, with_all_ranks
from manibench.baselines.algorithms.ppo.update import Learner
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import MakeAgent
from manibench.baselines.networks.layers import SeparateCriticAgent
from manibench.baselines.networks.tuned import KeypointAgent
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.policies.method import Method
from manibench.baselines.runs import devices, graphs, run_files
from manibench.baselines.runs.demonstrations import Demonstrations, load_demonstrations
from manibench.baselines.runs.environments import make_env
from manibench.baselines.runs.interrupts import Interrupted
from manibench.baselines.runs.reporting import Reporter
from manibench.baselines.runs.run import Result, Run, evaluate_checkpoint, given_parts, started
from manibench.baselines.runs.schedule import is_good_enough
from manibench.envs import SimulationError, UsageError


def train(
    config: Config,
    *,
    make_agent: MakeAgent = default_agent,
    extra_loss: ExtraLoss | None = None,
    method: Method | type[Method] | None = None,
) -> Result:
    """Train a policy, or with `config.evaluate` only evaluate one.

    Args:
        config: from `configure` or `parse_args`.
        make_agent: builds your own `Agent` from an `AgentSpec`.
        extra_loss: `(agent, minibatch, prediction)` to a scalar that is added to PPO's loss.
        method: your own `Method`, for those two and for wrappers, flags and metrics. A class is built with the flags
            that `config` has.
    """
    parts = given_parts(config, method, make_agent=make_agent, extra_loss=extra_loss)
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.memory_advice(smaller_flags(config)))
        run = stack.enter_context(started(config, parts, lambda spec, device: check_memory(spec, config, device)))
        if config.evaluate:
            return evaluate_checkpoint(config, run)
        _check_can_train(config, run)
        leads, num_envs = ranks.index() == 0, config.num_envs // ranks.count()
        first = run.resumed[1].step // config.batch_size if run.resumed else 0
        env = stack.enter_context(make_env(config, run.backend, num_envs, config.reconfiguration_freq, run.parts.wrap))
        demos = None if config.demos is None else _start_from_demos(config, run, env)
        folder = ranks.gather(stack.enter_context(run_files.claimed_folder(config)) if leads else Path())[0]
        vector_env, observation = start_training_env(env, config, folder, first, demos)
        stack.callback(vector_env.close)

        agent = run.policy.agent
        generator = torch.Generator(run.device).manual_seed(config.seed + 1_000_003 * ranks.index())
        # A user's network or loss may read anything, and may tie the critic to the actor.
        all_ours = run.parts.make_agent is default_agent and run.parts.extra_loss is None
        keep_images = not (all_ours and isinstance(agent, KeypointAgent) and run.parts.metrics is None)
        critic_thread = None
        if all_ours and isinstance(agent, SeparateCriticAgent) and _has_core_for_critic(config, run.device):
            critic_thread = stack.enter_context(devices.helper_thread())
        capture = graphs.capture_on_cuda if config.cudagraphs else None
        # Under several ranks, the normalisers share their statistics in the middle of acting.
        capture_acting = capture if ranks.count() == 1 else None
        capture_update = None if why_no_update_graph(config, run) else capture
        state = TrainingState(
            Collector(
                vector_env, agent, observation, generator, keep_images, capture_acting, update_statistics=demos is None
            ),
            Learner(agent, config, generator, run.parts.extra_loss, critic_thread, capture_update, demos),
            generator,
            keeps_observation=env.changes_observations,
            demos_digest=None if demos is None else demos.digest(),
        )
        if run.resumed:
            state.restore(*run.resumed)

        reporter = None
        if leads:
            print(introduction(config, run, folder), flush=True)
            reporter = stack.enter_context(Reporter(config, run, folder, first, PRESET_VERSIONS[config.preset]))
        with run.signals.held_back(ranks.count() > 1):
            metrics = _learn(config, run, first, state, reporter)
        if reporter:
            reporter.finish()
        return Result(folder, run.policy, ranks.gather(metrics)[0])


def _start_from_demos(config: Config, run: Run, env: AgentInputs) -> Demonstrations:
    """Load them, and clone them unless the weights come from a checkpoint."""
    if run.record.wrappers or run.policy.agent.memory_size:
        raise UsageError("--demos learns from single steps, so it takes no wrappers and no agent with memory.")
    demos = load_demonstrations(config, env, run.device)
    if run.resumed is None and config.checkpoint is None:
        print(f"Cloning {len(demos.lengths):,} demonstrations, of {len(demos):,} steps in all.", flush=True)
        clone(run.policy.agent, demos, config, torch.Generator(run.device).manual_seed(config.seed))
        ranks.copy_from_first(run.policy.agent)
    return demos


def _learn(config: Config, run: Run, first: int, state: TrainingState, reporter: Reporter | None) -> dict[str, float]:
    """Returns the final evaluation's metrics."""
    for done in itertools.count(first):
        evaluation = _between_iterations(done, state.snapshot(), run, reporter)
        if config.stop_at_success is not None:
            evaluation = ranks.gather(evaluation)[0]
        if done == config.num_iterations or is_good_enough(evaluation, config.stop_at_success):
            break
        state.learner.schedule(done / config.num_iterations)
        if done * config.batch_size >= (config.partial_reset_until or math.inf):
            go_on_past_success(state.collector.env)

        began = time.perf_counter()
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
        losses = state.learner.update(rollout, estimates)
        metrics = iteration_metrics(rollout, losses, method_metrics(run.parts, run.policy.agent, rollout))
        _check_finite(metrics, done + 1)
        if reporter:
            metrics["charts/learning_rate"] = state.learner.optimizer.learning_rate
            metrics["time/rollout_time"] = collected - began
            metrics["time/update_time"] = time.perf_counter() - collected
            metrics["time/rollout_fps"] = config.batch_size / (collected - began)
            reporter.log_iteration(done + 1, metrics)
    return evaluation


def _between_iterations(done: int, snapshot: dict[str, Any], run: Run, reporter: Reporter | None) -> dict[str, float]:
    """Stop if asked to, and save and evaluate if it is time. Other ranks' envs are fetched only for a checkpoint."""
    wishes = ranks.gather((reporter is not None and reporter.is_time_to_save(done), run.signals.caught))
    saves, signal = wishes[0][0], next((number for _, number in wishes if number is not None), None)
    if ranks.count() == 1 or saves or signal is not None:
        whole = snapshot if ranks.count() == 1 else with_all_ranks(snapshot)
        if reporter:
            reporter.hold(done, whole)
    if signal is not None:  # It was held back, or Python dropped its exception, as it does in a finaliser.
        raise Interrupted(signal)
    return reporter.between_iterations(done, saves) if reporter else {}


def _check_can_train(config: Config, run: Run) -> None:
    if config.cudagraphs and run.device.type != "cuda":
        raise UsageError("--cudagraphs needs the networks on a GPU, and this run has them on the CPU.")
    if run.eval_env.base_env.reward_mode == "none" and "reward_mode" not in config.env_kwargs:
        raise UsageError(
            f"{config.env_id} has no dense reward, in ManiSkill or here. To train on success alone, which PPO "
            "rarely finds by chance, add --env_kwargs reward_mode=sparse. --demos gives it a start."
        )
    if run.policy.agent.memory_size and config.num_minibatches > config.num_envs // ranks.count():
        raise UsageError(
            f"An agent with memory learns from whole envs, so --num_minibatches ({config.num_minibatches}) must be "
            f"at most the {config.num_envs // ranks.count()} envs."
        )
    if run.backend.name == "physx_cuda" and config.reconfiguration_freq and config.partial_reset:
        raise UsageError(
            "physx_cuda rebuilds all its scenes together or not at all, so --reconfiguration_freq needs "
            "--no_partial_reset."
        )


def _has_core_for_critic(config: Config, device: torch.device) -> bool:
    spare_core = torch.get_num_threads() == 1 and devices.cpu_threads(config) > 1
    return device.type == "cpu" and spare_core and not config.compile


def _check_finite(metrics: dict[str, float], iteration: int) -> None:
    losses = (tag for tag in metrics if tag.startswith("losses/") and tag != "losses/explained_variance")
    if bad := [tag for tag in losses if not math.isfinite(metrics[tag])]:
        raise SimulationError(
            f"Training stopped in iteration {iteration}, as {', '.join(bad)} stopped being finite. The checkpoints are "
            "from before that. Check your own network or loss, if any, or lower --learning_rate."
        )
