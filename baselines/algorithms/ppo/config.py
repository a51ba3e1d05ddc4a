"""The settings of a PPO run. Each field is a flag; the defaults here are ManiSkill's, which presets override."""

from dataclasses import dataclass
from typing import Annotated, Literal

from manibench.baselines import ranks
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.settings import Count, Positive, Real, Share, StepCount, Weight, Whole, field_types
from manibench.envs.utils.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """Training episodes."""

    sized_for: Literal["cpu", "cuda"] | None = None
    """The device for which the tuned preset chooses its envs, minibatches and steps. By default, the simulator's."""
    num_envs: Count = 512
    """Parallel training envs, on all ranks together."""
    partial_reset: bool = True
    """End a training episode at success."""
    partial_reset_until: StepCount | None = None
    """After this many env steps, episodes go on past success, so that the policy learns to stay there."""
    stagger_episodes: bool = False
    """Shorten each env's first episode by a different amount, so that every rollout sees all stages of the task."""
    reconfiguration_freq: Annotated[int, Whole(0)] | None = None
    """Resets between rebuilds of the scene, for tasks whose objects vary."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that PPO learns from."""


@dataclass(frozen=True, kw_only=True)
class ImitationSettings:
    """How PPO uses --demos."""

    clone_steps: Annotated[int, Whole(0)] = 5000
    """Updates that fit the actor to the demonstrations before PPO begins."""
    cloned_logstd: Annotated[float, Real(-10, 2)] = -2.3
    """The log of the standard deviation with which the cloned actor explores."""
    imitation_coef: Weight = 1.0
    """Weight of a loss on the distance from the demonstrations' actions."""
    demo_starts: Share = 0.3
    """The share of training episodes that start from a state of the demonstrations. Evaluation never does."""


@dataclass(frozen=True, kw_only=True)
class PpoSettings(ImitationSettings, EpisodeSettings):
    """PPO."""

    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` trains the hidden layers with Muon, and the rest with Adam."""
    learning_rate: Positive = 3e-4
    """The optimiser's step size."""
    anneal_lr: bool = False
    """Lower the learning rate linearly towards zero."""
    num_steps: Count = 50
    """Steps of each env in a rollout."""
    gamma: Share = 0.8
    """The discount."""
    gae_lambda: Share = 0.9
    """The lambda of generalised advantage estimation."""
    finite_horizon_gae: bool = False
    """Average the n-step estimates that exist, and do not give the longest one the weight of those that do not."""
    num_minibatches: Count = 32
    """Minibatches in an epoch."""
    update_epochs: Count = 4
    """Passes over each rollout."""
    norm_adv: bool = True
    """Standardise the advantages in each minibatch."""
    clip_coef: Positive = 0.2
    """How far the probability ratio may move from 1."""
    clip_vloss: bool = False
    """Clip the value's change by --clip_coef too."""
    ent_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    action_coef: Weight = 0.0
    """Weight of a loss on the squared mean action. It frees a policy that has settled on pressing against the table."""
    final_action_coef: Weight | None = None
    """Move that weight linearly to this value over the run. A large one slows the start of learning."""
    vf_coef: Weight = 0.5
    """Weight of the value loss."""
    max_grad_norm: Positive = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: Positive | None = 0.2
    """Stop an update when a minibatch's approximate KL divergence passes this."""
    compile: bool = False
    """Run the update's forward and backward passes through torch.compile. It needs a C++ compiler."""
    cudagraphs: bool = False
    """Replay acting, and each minibatch's whole step, as CUDA graphs. It is on by default on a GPU."""


@dataclass(frozen=True, kw_only=True)
class Config(PpoSettings, RunConfig):
    """PPO on a manibench task. A flag that you give wins over the preset."""

    algorithm = "ppo"
    derived = (*RunConfig.derived, "minibatch_size")
    most_used = ("env_id", "num_envs", *RunConfig.most_used[1:], "preset", "evaluate", "checkpoint")
    examples = (
        "--env_id PushCube-v1 --num_envs 1024",
        "--env_id PickCube-v1 --seed 2 --exp_name pick --track",
        "--resume runs/pick",
        "--evaluate --checkpoint runs/pick/final_ckpt.pt",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sized_for is not None and self.preset != "tuned":
            raise UsageError("--sized_for applies only to --preset tuned.")
        for name in field_types(ImitationSettings):
            if name in self.given_flags and self.demos is None:
                raise UsageError(f"--{name} needs --demos.")
            if name in self.given_flags and name.startswith("clone") and self.checkpoint is not None:
                raise UsageError(f"The weights of --checkpoint take the place of cloning, so leave out --{name}.")
        if not self.evaluate:
            self._check_sizes()

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    def _check_sizes(self) -> None:
        if self.num_envs % ranks.count():
            raise UsageError(
                f"--num_envs ({self.num_envs}) is shared among {ranks.count()} ranks, so it must be a multiple."
            )
        rollout = (
            f"a rollout has {self.batch_size:,} samples (--num_envs {self.num_envs} x --num_steps {self.num_steps})"
        )
        if self.minibatch_size < ranks.count():
            raise UsageError(f"--num_minibatches is {self.num_minibatches}, but {rollout}.")
        if self.num_iterations < 1:
            raise UsageError(f"--total_timesteps is {self.total_timesteps:,}, but {rollout}.")
