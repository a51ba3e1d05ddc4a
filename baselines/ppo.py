"""PPO from state observations: `python baselines/ppo.py --env_id PushCube-v1`. `--help` lists the flags.

This file is the whole algorithm: its flags, the advantages, the loss and the loop. Copy it anywhere and edit any line.
The copy films, logs, resumes and is reported as this does. docs/methods.md explains the parts that it imports.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor

from manibench.baselines import (
    Agent,
    AgentSpec,
    Between,
    Collector,
    Count,
    Demonstrations,
    EpisodeSettings,
    GradientStep,
    Method,
    Minibatch,
    Minibatches,
    Positive,
    Prediction,
    Result,
    Rollout,
    Run,
    RunConfig,
    Share,
    Weight,
    check_rollout_fits,
    clone_actor,
    default_agent,
    imitation_loss,
    parse_config,
    plain_errors,
    ppo_preset,
    started,
)
from manibench.envs import UsageError

Metrics = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Config(EpisodeSettings, RunConfig):
    """PPO.

    A flag that you give wins over the preset, and the preset over these defaults, which are ManiSkill's.
    """

    num_steps: Count = 50
    """Steps of each env in a rollout."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that PPO learns from."""
    gamma: Share = 0.8
    """The discount."""
    gae_lambda: Share = 0.9
    """The lambda of generalised advantage estimation."""
    finite_horizon_gae: bool = False
    """Average the n-step estimates that exist, and do not give the longest one the weight of those that do not."""
    bootstrap_failures: bool = True
    """Value the state in which an episode failed as if it could go on, as after a success or a time-out."""
    lasting_success: bool = False
    """Value a success that ends an episode as if its reward went on for ever, and not by the critic."""

    update_epochs: Count = 4
    """Passes over each rollout."""
    num_minibatches: Count = 32
    """Minibatches in an epoch."""
    norm_adv: bool = True
    """Standardise the advantages in each minibatch."""
    clip_coef: Positive = 0.2
    """How far the probability ratio may move from 1."""
    clip_vloss: bool = False
    """Clip the value's change by --clip_coef too."""
    vf_coef: Weight = 0.5
    """Weight of the value loss."""
    ent_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    min_logstd: Annotated[float, Between(-10, 2)] | None = None
    """After each update, raise the log of each action's standard deviation to at least this."""
    noise_correlation: Annotated[float, Between(0, 0.99)] = 0.0
    """Between the noise in one action and the next, so that exploration goes further. It falls to 0 by mid-run."""
    action_coef: Weight = 0.0
    """Weight of a loss on the squared mean action. It frees a policy that has settled on pressing against the table."""
    final_action_coef: Weight | None = None
    """Move that weight linearly to this value over the run. A large one slows the start of learning."""

    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` trains the hidden layers with Muon, and the rest with Adam."""
    learning_rate: Positive = 3e-4
    """The optimiser's step size."""
    anneal_lr: bool = False
    """Lower the learning rate linearly towards zero."""
    max_grad_norm: Positive = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: Positive | None = 0.2
    """Stop an update when a minibatch's approximate KL divergence passes this."""
    update_normalizers: bool = True
    """Let the networks' running statistics follow the observations."""

    clone_steps: Annotated[int, Between(0)] = 5000
    """With --demos: updates that fit the actor to them before PPO begins."""
    cloned_logstd: Annotated[float, Between(-10, 2)] = -2.3
    """With --demos: the log of the standard deviation with which the cloned actor explores."""
    imitation_coef: Weight = 1.0
    """With --demos: weight of a loss on the distance from their actions."""
    demo_starts: Share = 0.3
    """With --demos: the share of training episodes that start from one of their states. Evaluation never does."""

    sized_for: Literal["cpu", "cuda"] | None = None
    """The device for which the tuned preset chooses its envs, minibatches and steps. By default, the simulator's."""
    compile: bool = False
    """Run the update's forward and backward passes through torch.compile. It needs a C++ compiler."""
    cudagraphs: bool = False
    """Replay acting, and each minibatch's step, as CUDA graphs. On a GPU it is on, but for your own network or loss."""

    algorithm = "ppo"
    preset_versions: ClassVar = {"tuned": 9, "maniskill": 1}
    takes_ranks = True
    method_parts = ("estimate_advantages", "minibatch_loss", "extra_loss", "metrics")
    derived = (*RunConfig.derived, "minibatch_size")
    size_flags = ("num_envs", "num_steps", *RunConfig.size_flags)
    most_used = ("env_id", "num_envs", *RunConfig.most_used[1:], "preset", "evaluate", "checkpoint")
    shown = (
        "num_envs", "num_steps", "num_minibatches", "update_epochs", "total_timesteps", "learning_rate", "anneal_lr",
        "gamma", "gae_lambda", "target_kl", "partial_reset", "num_eval_envs", "eval_freq", "seed",
    )  # fmt: skip
    examples = (
        "--env_id PushCube-v1 --num_envs 1024",
        "--env_id PickCube-v1 --seed 2 --exp_name pick --track",
        "--resume runs/pick",
        "--evaluate --checkpoint runs/pick/final_ckpt.pt",
    )

    @classmethod
    def with_preset(cls, flags: dict[str, Any], sim_backend: str, device: torch.device) -> dict[str, Any]:
        return ppo_preset(flags, sim_backend, device)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    @property
    def memory_advice(self) -> str:
        return f"{super().memory_advice} Or raise --num_minibatches ({self.num_minibatches})."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sized_for is not None and self.preset != "tuned":
            raise UsageError("--sized_for applies only to --preset tuned.")
        if self.lasting_success and self.gamma == 1:
            raise UsageError("With --gamma 1 a lasting success has no finite value. Add --no_lasting_success.")
        for name in ("clone_steps", "cloned_logstd", "imitation_coef", "demo_starts"):
            if name in self.given_flags and self.demos is None:
                raise UsageError(f"--{name} needs --demos.")
            if name in self.given_flags and name.startswith("clone") and self.checkpoint is not None:
                raise UsageError(f"The weights of --checkpoint take the place of cloning, so leave out --{name}.")
        if not self.evaluate and self.minibatch_size < 1:
            raise UsageError(
                f"--num_minibatches is {self.num_minibatches}, but a rollout has {self.batch_size:,} samples "
                f"(--num_envs {self.num_envs} x --num_steps {self.num_steps})."
            )


def gae(rollout: Rollout, config: Config) -> Tensor:
    """Generalised advantage estimates, [steps, envs].

    They average the n-step estimates with weights lambda^(n-1). Where the episode or the rollout ends, the usual form
    gives all the remaining weight to the longest estimate, and the finite-horizon form divides by the weight used.
    """
    errors = config.reward_scale * rollout.rewards + config.gamma * rollout.next_values - rollout.values
    advantages = torch.empty_like(errors)
    total, weight = torch.zeros_like(errors[0]), torch.zeros_like(errors[0])
    for t in reversed(range(len(errors))):
        carried = config.gae_lambda * ~rollout.dones[t]
        weight = 1 + carried * weight if config.finite_horizon_gae else torch.ones_like(weight)
        total = weight * errors[t] + config.gamma * carried * total
        advantages[t] = total / weight
    return advantages


def ppo_loss(agent: Agent, batch: Minibatch, prediction: Prediction, config: Config) -> tuple[Tensor, Metrics]:
    """The clipped surrogate, the value loss and the entropy bonus as one scalar; and what to log under `losses/`."""
    distribution = agent.distribution(prediction.mean, batch.inputs)
    log_ratio = distribution.log_probability(batch.actions) - batch.log_probabilities
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
    policy_loss = -torch.minimum(batch.advantages * ratio, batch.advantages * clipped_ratio).mean()
    entropy = distribution.entropy()

    squared_error = (prediction.value - batch.returns).square()
    if config.clip_vloss:
        clipped_value = batch.values + (prediction.value - batch.values).clamp(-config.clip_coef, config.clip_coef)
        squared_error = torch.maximum(squared_error, (clipped_value - batch.returns).square())
    value_loss = 0.5 * squared_error.mean()

    loss = policy_loss - config.ent_coef * entropy + config.vf_coef * value_loss
    with torch.no_grad():
        diagnostics = {
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "old_approx_kl": -log_ratio.mean(),
            "clipfrac": ((ratio - 1).abs() > config.clip_coef).float().mean(),
        }
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **diagnostics}


class Learner:
    """Updates the agent from each rollout. A `Method` may replace `gae` and `ppo_loss`, or add to the loss."""

    def __init__(
        self,
        config: Config,
        agent: Agent,
        method: Method,
        generator: torch.Generator | None,
        demos: Demonstrations | None = None,
        graphs: bool = False,
        critic_thread: Executor | None = None,
    ) -> None:
        self.config = config
        self.agent = agent
        self.estimate_advantages = method.replacement("estimate_advantages") or gae
        self.main_loss = method.replacement("minibatch_loss") or ppo_loss
        self.extra_loss = method.replacement("extra_loss")
        # What changes over a run is a tensor, as a CUDA graph would go on using the first float.
        self.action_coef = agent.actor_logstd.new_full((), config.action_coef)
        self.minibatches = Minibatches(
            agent,
            generator,
            count=config.num_minibatches,
            standardise_advantages=config.norm_adv,
            demos=demos if config.imitation_coef else None,
        )
        self.step = GradientStep(
            agent,
            self.loss,
            select=self.minibatches.select,
            muon=config.optimizer == "muon",
            max_grad_norm=config.max_grad_norm,
            stop_if=None if config.target_kl is None else ("approx_kl", config.target_kl),
            compiled=config.compile,
            graphs=graphs and not agent.memory_size,
            critic_thread=critic_thread,
        )

    def loss(self, batch: Minibatch) -> tuple[Tensor, Metrics]:
        """All that is minimised, on every device and in every mode."""
        agent, config = self.agent, self.config
        prediction = agent(batch.inputs)
        loss, metrics = self.main_loss(agent, batch, prediction, config)
        added = dict(prediction.losses)
        if config.action_coef or config.final_action_coef:
            added["action"] = self.action_coef * prediction.mean.square().sum(dim=1).mean()
        if self.extra_loss is not None:
            added["extra"] = self.extra_loss(agent, batch, prediction)
        if batch.demo_inputs is not None and batch.demo_actions is not None:
            distance = imitation_loss(agent.best_action(batch.demo_inputs), batch.demo_actions)
            loss, metrics = loss + config.imitation_coef * distance, metrics | {"imitation": distance}
        return sum(added.values(), loss), metrics | added

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        """`progress` is the share of the run that is done. Returns what to log under `losses/`."""
        config = self.config
        self.step.learning_rate = config.learning_rate * (1 - progress if config.anneal_lr else 1)
        if config.final_action_coef is not None:
            self.action_coef.fill_(config.action_coef + progress * (config.final_action_coef - config.action_coef))

        advantages = self.estimate_advantages(rollout, config)
        self.agent.train()
        for selection in self.minibatches.of(rollout, advantages, epochs=config.update_epochs):
            self.step(selection)
            if self.step.has_stopped:
                break
        if config.min_logstd is not None:
            self.agent.actor_logstd.detach().clamp_(min=config.min_logstd)

        unexplained = advantages.var(correction=0) / (advantages + rollout.values).var(correction=0)
        return self.step.finish_update() | {"explained_variance": 1 - unexplained}


def train(
    config: Config,
    *,
    make_agent: Callable[[AgentSpec], Agent] = default_agent,
    extra_loss: Callable[[Agent, Minibatch, Prediction], Tensor] | None = None,
    method: Method | type[Method] | None = None,
) -> Result:
    """Train a policy, or with `config.evaluate` only evaluate one.

    Args:
        config: from `configure` or `parse_args`.
        make_agent: builds your own `Agent` from an `AgentSpec`.
        extra_loss: `(agent, minibatch, prediction)` to a scalar that is added to PPO's loss.
        method: your own `Method`, for those two and any other part. A class is built with the flags that `config` has.
    """
    with started(config, method, make_agent=make_agent, extra_loss=extra_loss) as run:
        if config.evaluate:
            return run.evaluate()
        collector, learner = set_up(config, run)

        for progress in run.iterations():  # Between two, it evaluates, saves, and stops on a signal.
            began = time.perf_counter()
            rollout = collector.collect(config.num_steps, config.noise_correlation * max(0.0, 1 - 2 * progress))
            collected = time.perf_counter()
            run.log(learner.update(rollout, progress), group="losses")
            run.log({"learning_rate": learner.step.learning_rate}, group="charts")
            times = {"rollout_time": collected - began, "update_time": time.perf_counter() - collected}
            run.log(times | {"rollout_fps": config.batch_size / times["rollout_time"]}, group="time")
            if (metrics := run.method.replacement("metrics")) is not None:
                with torch.no_grad():
                    run.log(metrics(run.agent, rollout), group="method")
    return run.result


def set_up(config: Config, run: Run) -> tuple[Collector, Learner]:
    """The two halves of an iteration: new, or as they were when a resumed run was saved."""
    agent = run.agent
    check_rollout_fits(run, config.num_envs, config.num_steps, config.num_minibatches)
    graphs = run.allows_graphs(config.cudagraphs)
    if run.demos is not None and run.starts_untrained:
        clone_actor(agent, run.demos, config.clone_steps, config.cloned_logstd, config.seed)

    collector = Collector(
        run.make_env(config, demo_starts=config.demo_starts),
        agent,
        run.generator,
        update_normalizers=config.update_normalizers,
        bootstrap_failures=config.bootstrap_failures,
        success_worth=config.reward_scale / (1 - config.gamma) if config.lasting_success else None,
        # Two of our encoders learn without the images. Make this True if your loss reads batch.inputs["rgb"].
        keep_images=agent.learns_from_images or any(map(run.method.replacement, config.method_parts)),
        graphs=graphs,
    )
    learner = Learner(config, agent, run.method, run.generator, run.demos, graphs, run.critic_thread)
    run.keep(collector=collector, optimizer=learner.step)
    return collector, learner


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(parse_config(Config, argv, prog, obs_mode="state"))  # "rgb" learns from pixels.


if __name__ == "__main__":
    main()
