"""PPO, from top to bottom."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from manibench.baselines import runs
from manibench.baselines.agent import Agent, MakeAgent
from manibench.baselines.checkpoints import load_weights, read_checkpoint
from manibench.baselines.config import Config
from manibench.baselines.environments import action_bounds, agent_spec, check_memory, make_env, start_training_env
from manibench.baselines.evaluation import Evaluator
from manibench.baselines.networks import default_agent
from manibench.baselines.objective import advantages
from manibench.baselines.policy import Policy
from manibench.baselines.reporting import Reporter, summary
from manibench.baselines.rollout import Collector
from manibench.baselines.tracking import Tracker
from manibench.baselines.update import ExtraLoss, update
from manibench.envs.machine import usable_cores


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
    if not config.evaluate:
        runs.check_run_name(config)
    device = torch.device("cuda" if config.cuda and torch.cuda.is_available() else "cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch_settings(config, device))
        eval_env = stack.enter_context(make_env(config, config.num_eval_envs, config.eval_reconfiguration_freq))
        task = eval_env.base_env
        agent = make_agent(agent_spec(eval_env, config)).to(device)
        if config.checkpoint is not None:
            load_weights(agent, read_checkpoint(config.checkpoint), config.checkpoint)
        policy = Policy(
            agent, action_bounds(task), {k: v for k, v in task.env_kwargs.items() if k != "reconfiguration_freq"}
        )

        if config.evaluate:
            folder = Path(str(config.checkpoint)).parent
            metrics, video = stack.enter_context(
                contextlib.closing(Evaluator(eval_env, config, folder / "test_videos"))
            )(policy)
            print(f"{config.env_id} on {task.sim_backend}: {summary(metrics)}" + (f"\nVideo: {video}" if video else ""))
            return Result(folder, policy, metrics)

        check_memory(agent.spec, config, device)
        env = stack.enter_context(make_env(config, config.num_envs, config.reconfiguration_freq))
        description = runs.describe(config, task, device)
        folder = runs.claim_folder(config, description)
        print(runs.introduction(config, task, agent.spec, device, folder), flush=True)
        vector_env, observation = start_training_env(env, config, folder)
        stack.callback(vector_env.close)
        generator = torch.Generator(device).manual_seed(config.seed)
        run = Reporter(
            config,
            folder,
            policy,
            runs.provenance(config, task),
            stack.enter_context(contextlib.closing(Evaluator(eval_env, config, folder / "videos"))),
            stack.enter_context(Tracker(config, folder, description)),
        )
        metrics = _learn(
            config, agent, Collector(vector_env, agent, observation, generator), generator, extra_loss, run
        )
        return Result(folder, policy, metrics)


def _learn(
    config: Config,
    agent: Agent,
    collector: Collector,
    generator: torch.Generator,
    extra_loss: ExtraLoss | None,
    run: Reporter,
) -> dict[str, float]:
    optimizer = torch.optim.Adam(agent.parameters(), config.learning_rate, eps=1e-5, fused=True)
    with run.progress:
        for done in range(config.num_iterations):
            if done % config.eval_freq == 0:
                run.evaluate(done)
            rate = config.learning_rate * (1 - done / config.num_iterations if config.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = rate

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
            losses = update(agent, optimizer, rollout, estimates, config, generator, extra_loss)
            run.log_iteration(
                done + 1, rollout.metrics, losses, rate, collected - started, time.perf_counter() - collected
            )
        return run.evaluate(config.num_iterations)


@contextlib.contextmanager
def _torch_settings(config: Config, device: torch.device) -> Iterator[None]:
    """Seed and configure torch for the run, and afterwards leave it as it was found.

    Our own sampling has its own generator. The global one is seeded for layers: their first weights, and dropout.
    """
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(config.seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(config.seed)
        torch.set_num_threads(config.torch_threads or config.num_threads or min(threads, usable_cores()))
        torch.backends.cudnn.deterministic = config.torch_deterministic
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.backends.cudnn.deterministic = deterministic
