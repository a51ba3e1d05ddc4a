"""PPO, from top to bottom."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from manibench.baselines import devices, ranks, runs
from manibench.baselines.agent import MakeAgent
from manibench.baselines.checkpoints import load_weights, read_checkpoint
from manibench.baselines.config import Config
from manibench.baselines.environments import (
    AgentInputs,
    action_bounds,
    agent_spec,
    check_memory,
    make_env,
    start_training_env,
)
from manibench.baselines.evaluation import Evaluator
from manibench.baselines.networks import default_agent
from manibench.baselines.objective import advantages
from manibench.baselines.policy import Policy
from manibench.baselines.reporting import Reporter, iteration_metrics, summary
from manibench.baselines.rollout import Collector
from manibench.baselines.update import ExtraLoss, Learner
from manibench.envs import UsageError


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
        runs.check_run_name(config)
    backend, device = devices.place(config.env_id, config.sim_backend, config.cuda, config.device, config.env_kwargs)
    if config.cudagraphs and device.type != "cuda":
        raise UsageError("--cudagraphs needs the networks on a GPU, and this run has them on the CPU.")
    with contextlib.ExitStack() as stack:
        for context in (devices.memory_advice(config), devices.torch_settings(config, device), ranks.joined(device)):
            stack.enter_context(context)
        num_eval_envs = config.num_eval_envs if leads else 1  # Other ranks only read its spaces.
        eval_env = stack.enter_context(make_env(config, backend, num_eval_envs, config.eval_reconfiguration_freq))
        policy = _initial_policy(config, eval_env, make_agent, device)
        if config.evaluate:
            return _evaluate_checkpoint(config, eval_env, policy)

        check_memory(policy.agent.spec, config, device)
        num_envs = config.num_envs // ranks.count()
        env = stack.enter_context(make_env(config, backend, num_envs, config.reconfiguration_freq))
        reporter = stack.enter_context(Reporter(config, eval_env, policy)) if leads else None
        vector_env, observation = start_training_env(env, config, reporter.folder if reporter else None)
        stack.callback(vector_env.close)
        generator = torch.Generator(device).manual_seed(config.seed + 1_000_003 * ranks.index())
        collector = Collector(vector_env, policy.agent, observation, generator)
        _learn(config, collector, Learner(policy.agent, config, generator, extra_loss), reporter)
        outcome = ranks.gather((reporter.folder, reporter.evaluate(config.num_iterations)) if reporter else None)[0]
    assert outcome is not None
    return Result(outcome[0], policy, outcome[1])


def _learn(config: Config, collector: Collector, learner: Learner, reporter: Reporter | None) -> None:
    for done in range(config.num_iterations):
        if reporter and done % config.eval_freq == 0:
            reporter.evaluate(done)
        rate = config.learning_rate * (1 - done / config.num_iterations if config.anneal_lr else 1)
        learner.optimizer.param_groups[0]["lr"] = rate

        started = time.perf_counter()
        rollout = collector.collect(config.num_steps)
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
        metrics = iteration_metrics(rollout, learner.update(rollout, estimates))
        if reporter:
            reporter.log_iteration(done + 1, metrics, rate, collected - started, time.perf_counter() - collected)


def _initial_policy(config: Config, env: AgentInputs, make_agent: MakeAgent, device: torch.device) -> Policy:
    agent = make_agent(agent_spec(env, config)).to(device)
    if config.checkpoint is not None:
        load_weights(agent, read_checkpoint(config.checkpoint), config.checkpoint)
    ranks.copy_from_first(agent)
    env_kwargs = {name: value for name, value in env.base_env.env_kwargs.items() if name != "reconfiguration_freq"}
    return Policy(agent, action_bounds(env.base_env), env_kwargs)


def _evaluate_checkpoint(config: Config, env: AgentInputs, policy: Policy) -> Result:
    folder = Path(str(config.checkpoint)).parent
    with contextlib.closing(Evaluator(env, config, folder / "test_videos")) as evaluator:
        metrics, video = evaluator(policy)
    print(f"{config.env_id} on {env.base_env.sim_backend}: {summary(metrics)}" + (f"\nVideo: {video}" if video else ""))
    return Result(folder, policy, metrics)
