"""The settings of a PPO run. Each field is a flag; the defaults here are ManiSkill's, which presets override."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from manibench.baselines import ranks
from manibench.envs.core.modes import RENDER_MODES
from manibench.envs.scene.camera import MAX_IMAGE_SIZE
from manibench.envs.utils.errors import UsageError, check_choice, check_float, check_int

PRESETS = ("tuned", "maniskill")


@dataclass(frozen=True, kw_only=True)
class Config:
    """PPO on a manibench task. A flag that you give wins over the preset."""

    obs_mode: Literal["state", "rgb"] = "state"
    """What the policy sees. The script sets it."""
    preset: Literal["tuned", "maniskill"] = "tuned"
    """`tuned`: our fastest way to solve the task. `maniskill`: ManiSkill's networks and defaults."""

    exp_name: str | None = None
    """The run's name, and its folder under --run_dir. By default it is made from the task, seed and time."""
    run_dir: str = "runs"
    """The folder that holds the runs."""
    seed: int = 1
    """Seeds the envs, the weights and the sampling."""
    torch_deterministic: bool = True
    """Use cuDNN's deterministic algorithms."""
    cuda: bool = True
    """Use an NVIDIA GPU if there is one."""
    device: str | None = None
    """cpu, cuda or cuda:N: for the networks, and for the simulator unless --sim_backend names a CPU one."""
    tf32: bool = False
    """Multiply matrices in TF32 on a GPU."""
    compile: bool = False
    """Run the update's forward and backward passes through torch.compile. It needs a C++ compiler."""
    cudagraphs: bool = False
    """Replay those passes as CUDA graphs."""
    num_threads: int | None = None
    """CPU threads for simulation, cameras and the critic. By default, all usable cores."""
    torch_threads: int | None = None
    """CPU threads within each of torch's operations. By default, as --num_threads."""
    save_model: bool = True
    """Write checkpoints: at each evaluation, by the clock, and when the run is interrupted."""
    checkpoint_minutes: float = 5.0
    """The longest time between checkpoints."""
    keep_checkpoints: int = 5
    """How many of the latest to keep, beside best_ckpt.pt and final_ckpt.pt."""
    resume: str | None = None
    """A run's folder, to carry on exactly where it stopped; or `auto`, to start this command's run or carry it on."""
    evaluate: bool = False
    """Only evaluate --checkpoint, and write test_videos/ beside it."""
    checkpoint: str | None = None
    """A checkpoint to evaluate, or to start from. It supplies the task and the network."""

    track: bool = False
    """Also log to Weights & Biases."""
    wandb_project_name: str = "manibench"
    """The W&B project."""
    wandb_entity: str | None = None
    """The W&B team or user."""
    wandb_group: str = "PPO"
    """The W&B group."""

    capture_video: bool = True
    """Record each evaluation."""
    render_mode: str = "all"
    """What videos show: rgb_array, sensors or all."""
    num_video_envs: int = 16
    """The most envs that a video shows."""
    save_train_video_freq: int | None = None
    """Also record every n-th training rollout."""

    env_id: str = "PushCube-v1"
    """The task."""
    sim_backend: str = "auto"
    """mujoco_cpu, mujoco_warp, ManiSkill's physx_cpu or physx_cuda, or auto: MuJoCo if we have the task."""
    import_module: str | None = None
    """A module, or a .py file, that registers your own task."""
    control_mode: str | None = "pd_joint_delta_pos"
    """What an action means."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Other arguments of make(): a JSON object, or pairs such as max_episode_steps=80 sensor_configs.fov=1.2."""
    image_size: int | None = None
    """Width and height of the policy's cameras. None keeps the task's."""
    include_state: bool = True
    """Give an RGB policy the robot's joints and tool pose too."""
    include_depth: bool = False
    """Give an RGB policy each camera's depth too."""
    randomize: bool = False
    """Vary masses, friction, colours, lighting and camera poses. --env_kwargs randomization.mass=0.5 sets one."""
    num_envs: int = 512
    """Parallel training envs, on all ranks together."""
    partial_reset: bool = True
    """End a training episode at success."""
    partial_reset_until: int | None = None
    """After this many env steps, episodes go on past success, so that the policy learns to stay there."""
    stagger_episodes: bool = False
    """Shorten each env's first episode by a different amount, so that every rollout sees all stages of the task."""
    reconfiguration_freq: int | None = None
    """Resets between rebuilds of the scene, for tasks whose objects vary."""
    reward_scale: float = 1.0
    """Multiplies the rewards that PPO learns from."""

    num_eval_envs: int = 8
    """Parallel evaluation envs."""
    num_eval_steps: int | None = None
    """Steps in an evaluation. By default, one whole episode."""
    eval_freq: int = 25
    """Iterations between evaluations. The final policy is always evaluated."""
    eval_untrained: bool = True
    """Evaluate before the first iteration too."""
    eval_at_train_success: float | None = None
    """Also evaluate when this share of training episodes succeed, until an evaluation reaches 90 %, or
    --stop_at_success. Sampled actions succeed less often than the mean action does."""
    stop_at_success: float | None = None
    """End the run at the first evaluation whose success_once is at least this, such as 0.95."""
    eval_partial_reset: bool = False
    """End an evaluation episode at success."""
    eval_reconfiguration_freq: int | None = 1
    """As --reconfiguration_freq, for evaluation."""

    total_timesteps: int = 10_000_000
    """Env steps to train for, rounded down to whole iterations."""
    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` trains the hidden layers with Muon, and the rest with Adam."""
    learning_rate: float = 3e-4
    """The optimiser's step size."""
    anneal_lr: bool = False
    """Lower the learning rate linearly towards zero."""
    num_steps: int = 50
    """Steps of each env in a rollout."""
    gamma: float = 0.8
    """The discount."""
    gae_lambda: float = 0.9
    """The lambda of generalised advantage estimation."""
    finite_horizon_gae: bool = False
    """Average the n-step estimates that exist, and do not give the longest one the weight of those that do not."""
    num_minibatches: int = 32
    """Minibatches in an epoch."""
    update_epochs: int = 4
    """Passes over each rollout."""
    norm_adv: bool = True
    """Standardise the advantages in each minibatch."""
    clip_coef: float = 0.2
    """How far the probability ratio may move from 1."""
    clip_vloss: bool = False
    """Clip the value's change by --clip_coef too."""
    ent_coef: float = 0.0
    """Weight of the entropy bonus."""
    action_coef: float = 0.0
    """Weight of a loss on the squared mean action. It frees a policy that has settled on pressing against the table."""
    final_action_coef: float | None = None
    """Move that weight linearly to this value over the run. A large one slows the start of learning."""
    vf_coef: float = 0.5
    """Weight of the value loss."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: float | None = 0.2
    """Stop an update when a minibatch's approximate KL divergence passes this."""
    privileged: bool = False
    """Tuned RGB only: the simulator's state trains the encoder, by regression, and the critic reads it. The
    actor never does."""

    def __post_init__(self) -> None:
        check_choice("--preset", self.preset, PRESETS)
        check_choice("--optimizer", self.optimizer, ("adam", "muon"))
        check_choice("obs_mode", self.obs_mode, ("state", "rgb"))
        check_choice("--render_mode", self.render_mode, RENDER_MODES)
        for name, value in dataclasses.asdict(self).items():
            check_range(name, value)
        self._check_combinations()

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    def _check_combinations(self) -> None:
        if self.evaluate and self.checkpoint is None:
            raise UsageError("--evaluate needs --checkpoint, such as runs/NAME/final_ckpt.pt.")
        if self.include_depth and self.obs_mode != "rgb":
            raise UsageError("--include_depth applies only to ppo_rgb.py.")
        if self.privileged and (self.preset, self.obs_mode) != ("tuned", "rgb"):
            raise UsageError("--privileged applies only to RGB policies under --preset tuned.")
        for name in self.env_kwargs.keys() & _SET_BY_FLAGS:
            source = "the script" if name == "obs_mode" else f"--{name}"
            raise UsageError(f"--env_kwargs cannot set {name}, which comes from {source}.")
        if self.evaluate:
            if self.stop_at_success is not None:
                raise UsageError("--stop_at_success ends training, so it cannot go with --evaluate.")
            if ranks.count() > 1:
                raise UsageError("--evaluate runs in one process. Start it without torchrun.")
            return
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


_SET_BY_FLAGS = {
    "env_id", "obs_mode", "control_mode", "render_mode", "num_envs", "num_threads", "sim_backend",
    "device", "reconfiguration_freq",
}  # fmt: skip
_COUNTS = (
    "num_envs", "num_eval_envs", "num_eval_steps", "eval_freq", "total_timesteps", "num_steps", "num_minibatches",
    "update_epochs", "save_train_video_freq", "partial_reset_until",
)  # fmt: skip
_INT_RANGES: dict[str, tuple[int, float]] = dict.fromkeys(_COUNTS, (1, math.inf)) | {
    "seed": (0, 2**32 - 1),
    "num_threads": (1, 1024),
    "torch_threads": (1, 1024),
    "num_video_envs": (1, 64),
    "keep_checkpoints": (3, math.inf),
    "image_size": (1, MAX_IMAGE_SIZE),
    "reconfiguration_freq": (0, math.inf),
    "eval_reconfiguration_freq": (0, math.inf),
}
_POSITIVE = ("learning_rate", "clip_coef", "max_grad_norm", "target_kl", "reward_scale", "checkpoint_minutes")
_FLOAT_RANGES = {
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "eval_at_train_success": (0, 1),
    "stop_at_success": (0, 1),
    "ent_coef": (0, math.inf),
    "vf_coef": (0, math.inf),
    "action_coef": (0, math.inf),
    "final_action_coef": (0, math.inf),
}


def check_range(name: str, value: Any) -> None:
    """Raise if the value is out of range for the flag `name`."""
    if value is None and "None" in str(Config.__annotations__[name]):
        return
    if name in _INT_RANGES:
        check_int(f"--{name}", value, *_INT_RANGES[name])
    elif name in _FLOAT_RANGES:
        check_float(f"--{name}", value, *_FLOAT_RANGES[name])
    elif name in _POSITIVE:
        check_float(f"--{name}", value, 0, open_=True)
