"""SAC, from state or pixels: `python baselines/sac.py --env_id PushCube-v1`. `--help` lists the flags.

This file is the whole algorithm (Haarnoja and others, 2018): its flags, its preset, the losses and the loop. Copy it
anywhere and edit any line. The copy films, logs, resumes and is reported as this does.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from manibench.baselines import (
    Between,
    Count,
    EpisodeSettings,
    GradientStep,
    Positive,
    ReplayBuffer,
    Result,
    Run,
    RunConfig,
    Share,
    SoftActor,
    SquashedAgent,
    TrainingEnv,
    Transitions,
    Weight,
    parse_config,
    plain_errors,
    started,
)
from manibench.envs import UsageError

Metrics = dict[str, Tensor]

PRESET: dict[str, Any] = {
    "num_envs": 64,
    "total_timesteps": 240_000,
    "partial_reset": False,
    "stagger_episodes": True,
    "num_eval_envs": 128,
    "num_video_envs": 2,
    "eval_untrained": False,
    "torch_threads": 1,
    "tf32": True,
    "wandb_group": "SAC",
}
PRESET_FOR_STATE: dict[str, Any] = {"relative_poses": True}
PRESET_FOR_PIXELS: dict[str, Any] = {"image_size": 64, "encoder": "keypoints", "buffer_size": 100_000}
EVALUATIONS = 8


@dataclass(frozen=True, kw_only=True)
class Config(EpisodeSettings, RunConfig):
    """SAC.

    An iteration takes `num_steps` steps in every env, and then learns from the replay buffer.
    """

    num_steps: Count = 8
    """Steps of each env in an iteration."""
    utd: Positive = 0.125
    """Updates for each env step."""
    minibatch_size: Count = 256
    """Steps from the replay buffer in each update."""
    buffer_size: Annotated[int, Between(1, 2**24)] = 1_000_000
    """Observations in each rank's replay buffer."""
    learning_starts: Annotated[int, Between(0)] = 2048
    """Env steps before the first update."""

    gamma: Share = 0.8
    """The discount."""
    tau: Share = 0.02
    """How far the target critics move towards the critics in each update."""
    alpha: Positive = 0.01
    """The temperature: the weight of the entropy beside the reward. With --autotune, its first value."""
    autotune: bool = True
    """Adjust the temperature, to hold the entropy at --target_entropy."""
    target_entropy: Annotated[float, Between(-10, 0.69)] = -0.4
    """For each of the action's dimensions, in nats. Uniform actions have 0.69. At -1 a policy hurries its grasp."""
    huber_delta: Positive | None = 0.02
    """A critic's error counts by its square up to this, and linearly beyond. With another reward_mode it is None."""
    action_coef: Weight = 0.003
    """Weight of a loss on the squared action. It stills the joints that the reward does not care about."""

    optimizer: Literal["adam", "muon"] = "muon"
    """`muon` trains the hidden layers with Muon, and the rest with Adam."""
    learning_rate: Positive = 6e-4
    """The optimiser's step size."""
    anneal_lr: bool = True
    """Lower the learning rate linearly towards zero."""
    cudagraphs: bool = False
    """Replay each update as a CUDA graph. On a GPU it is on, but for your own network or a copy that you edited."""

    algorithm = "sac"
    preset_versions: ClassVar = {"tuned": 3}
    takes_ranks = True
    derived = (*RunConfig.derived, "updates")
    size_flags = ("num_envs", "num_steps", *RunConfig.size_flags)
    most_used = ("env_id", "obs_mode", "num_envs", "utd", *RunConfig.most_used[1:], "evaluate", "checkpoint")
    shown = ("num_envs", "num_steps", "utd", "minibatch_size", "buffer_size", "gamma", *RunConfig.shown)
    examples: ClassVar = ("--env_id PushCube-v1", "--env_id PushCube-v1 --obs_mode rgb", "--resume runs/NAME")

    @classmethod
    def with_preset(cls, flags: dict[str, Any], sim_backend: str, device: torch.device) -> dict[str, Any]:
        for_inputs = PRESET_FOR_PIXELS if flags.get("obs_mode") == "rgb" else PRESET_FOR_STATE
        values = PRESET | for_inputs | {"cudagraphs": device.type == "cuda"} | flags
        if flags.get("env_kwargs", {}).get("reward_mode") not in (None, "normalized_dense"):
            values.setdefault("huber_delta", None)
        iterations = values["total_timesteps"] // (values["num_envs"] * values.get("num_steps", cls.num_steps))
        return {"eval_freq": max(1, -(-iterations // EVALUATIONS))} | values

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def updates(self) -> int:
        """In each iteration."""
        return round(self.utd * self.batch_size)

    @property
    def memory_advice(self) -> str:
        return f"{super().memory_advice} Or lower --buffer_size ({self.buffer_size}) or --minibatch_size."

    def __post_init__(self) -> None:
        if self.privileged:
            raise UsageError("--privileged applies only to PPO.")
        super().__post_init__()
        if not self.autotune and "target_entropy" in self.given_flags:
            raise UsageError("--target_entropy needs --autotune.")
        if self.evaluate:
            return
        if self.updates < 1:
            raise UsageError(f"--utd {self.utd} gives no update in an iteration of {self.batch_size:,} steps.")
        if self.buffer_size < 4 * self.num_envs:
            raise UsageError(f"--buffer_size must be at least {4 * self.num_envs:,}, four times --num_envs.")
        if self.learning_starts >= self.num_iterations * self.batch_size:
            raise UsageError(f"The run would end before --learning_starts ({self.learning_starts:,} steps).")


def sac_loss(
    agent: SquashedAgent, targets: nn.Module, batch: Transitions, noise: Tensor, config: Config
) -> tuple[Tensor, Metrics]:
    """The critics', the actor's and the temperature's losses as one scalar; and what to log under `losses/`.

    Each reaches only its own weights, and the critics' also trains the encoder. `noise` is [2, n, action_size].
    """
    temperature = config.alpha * agent.log_temperature.detach().exp()
    with torch.no_grad():
        next_features = agent.features(agent.prepare(batch.next_observations))
        next_actions, next_log_probabilities = agent.sample(next_features, noise[0])
        next_values = targets(next_features, next_actions).amin(dim=0) - temperature * next_log_probabilities
        returns = batch.rewards + config.gamma * ~batch.failed * next_values
    features = agent.features(agent.prepare(batch.observations))
    values = agent.critics(features, batch.actions)
    errors = (values - returns).abs()
    # Squared, the large errors of whether a grasp holds would drown the small ones that say where to carry the object.
    bounded = errors.clamp(max=config.huber_delta or math.inf)
    critic_loss = (bounded * (2 * errors - bounded)).mean(dim=1).sum()

    actions, log_probabilities = agent.sample(features.detach(), noise[1])
    agent.critics.requires_grad_(False)
    actor_loss = (temperature * log_probabilities - agent.critics(features.detach(), actions).mean(dim=0)).mean()
    agent.critics.requires_grad_(True)
    actor_loss = actor_loss + config.action_coef * actions.square().sum(dim=1).mean()

    entropy = -log_probabilities.detach().mean()
    loss = critic_loss + actor_loss
    if config.autotune:
        loss = loss + agent.log_temperature * (entropy - config.target_entropy * agent.spec.action_size)
    metrics = {"qf_loss": critic_loss / 2, "actor_loss": actor_loss, "qf_values": values.mean()}
    return loss, metrics | {"entropy": entropy, "alpha": temperature}


class Learner:
    """Updates the agent from the replay buffer."""

    def __init__(self, config: Config, agent: SquashedAgent, buffer: ReplayBuffer, run: Run) -> None:
        self.config = config
        self.agent = agent
        self.buffer = buffer
        self.generator = run.generator
        self.targets = copy.deepcopy(agent.critics).requires_grad_(False)
        graphs = run.allows_graphs(config.cudagraphs)
        self.step = GradientStep(agent, self.loss, muon=config.optimizer == "muon", graphs=graphs)

    def loss(self, drawn: dict[str, Tensor]) -> tuple[Tensor, Metrics]:
        batch = self.buffer.transitions(drawn["places"])
        return sac_loss(self.agent, self.targets, batch, drawn["noise"], self.config)

    def update(self, progress: float) -> Metrics:
        """`progress` is the share of the run that is done. Returns what to log under `losses/`."""
        config, agent = self.config, self.agent.train()
        self.step.learning_rate = config.learning_rate * (1 - progress if config.anneal_lr else 1)
        for places in self.buffer.draw(config.updates, config.minibatch_size):
            noise = torch.randn(2, len(places), agent.spec.action_size, generator=self.generator, device=places.device)
            self.step({"places": places, "noise": noise})
            for target, weight in zip(self.targets.parameters(), agent.critics.parameters(), strict=True):
                target.lerp_(weight.detach(), config.tau)
        return self.step.finish_update()


@torch.no_grad()
def collect(env: TrainingEnv, agent: SquashedAgent, buffer: ReplayBuffer, run: Run, num_steps: int) -> None:
    """Add that many steps of every env, with sampled actions."""
    agent.eval()
    for _ in range(num_steps):
        observation = {name: value.to(run.device) for name, value in env.observation.items()}
        features = agent.features(agent.prepare(observation, update_statistics=True))
        noise = torch.randn(env.num_envs, agent.spec.action_size, generator=run.generator, device=run.device)
        actions, _ = agent.sample(features, noise)
        outcome = env.step(agent.to_bounds(actions))
        buffer.add(actions, outcome, env.ended)


def train(config: Config, *, method: SoftActor | type[SoftActor] = SoftActor) -> Result:
    """Train a policy, or with `config.evaluate` only evaluate one.

    Args:
        config: from `make_config(Config, ...)` or `parse_config`.
        method: a subclass of `SoftActor` may add an encoder, wrappers and flags.
    """
    with started(config, method) as run:
        if config.evaluate:
            return run.evaluate()
        if not isinstance(agent := run.agent, SquashedAgent):
            raise UsageError(f"SAC needs a SquashedAgent, as SoftActor builds, and got a {type(agent).__name__}.")
        buffer = ReplayBuffer(run, config.buffer_size, config.envs_of_one_rank())
        env = run.make_env(config)
        agent.bounds.copy_(env.action_bounds)
        buffer.start(env.observation)
        learner = Learner(config, agent, buffer, run)
        run.keep(optimizer=learner.step, targets=learner.targets)
        run.keep_large(buffer=buffer)

        for progress in run.iterations():  # Between two, it evaluates, saves, and stops on a signal.
            collect(env, agent, buffer, run, config.num_steps)
            if (round(progress * config.num_iterations) + 1) * config.batch_size > config.learning_starts:
                run.log(learner.update(progress), group="losses")
                run.log({"learning_rate": learner.step.learning_rate}, group="charts")
    return run.result


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(parse_config(Config, argv, prog, method=SoftActor))


if __name__ == "__main__":
    main()
