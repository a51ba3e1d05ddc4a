"""The flags that a run of any algorithm has, in the groups that modules read. The defaults are ManiSkill's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import torch
from tyro.conf import Suppress

from manibench.baselines import ranks
from manibench.baselines.evaluation.settings import EvaluationSettings
from manibench.baselines.settings import Between, Count, Positive, StepCount, check_field, field_types
from manibench.envs import BatchedEnv
from manibench.envs.core.modes import RENDER_MODES
from manibench.envs.scene.camera import MAX_IMAGE_SIZE
from manibench.envs.utils.errors import UsageError, check_choice, check_name

_SET_BY_FLAGS = {
    "env_id", "obs_mode", "control_mode", "render_mode", "num_envs", "num_threads", "sim_backend",
    "device", "reconfiguration_freq",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """The task, and what the policy sees."""

    env_id: str = "PushCube-v1"
    """The task. `manibench list` shows them all."""
    obs_mode: Literal["state", "rgb"] = "state"
    """What the policy sees. For PPO, the script sets it."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method."""
    control_mode: str | None = "pd_joint_delta_pos"
    """What an action means. A task of your own has its robot's first mode."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Other arguments of make(): a JSON object, or pairs such as max_episode_steps=80 sensor_configs.fov=1.2."""
    image_size: Annotated[int, Between(1, MAX_IMAGE_SIZE)] | None = None
    """Width and height of the policy's cameras. None keeps the task's."""
    include_state: bool = True
    """Give an RGB policy the robot's joints and tool pose too."""
    include_depth: bool = False
    """Give an RGB policy each camera's depth too."""
    encoder: Literal["keypoints", "cnn", "nature"] | None = None
    """Tuned RGB only: colour filters that start as hues, a small network with random weights, or ManiSkill's."""
    privileged: bool = False
    """Tuned RGB only: the simulator's state trains the encoder, by regression, and the critic reads it. The
    actor never does."""
    relative_poses: bool = False
    """Tuned state only: the networks also read the observation's poses as seen from each other."""
    two_way_gripper: bool = False
    """Tuned PPO only: the policy opens or closes a gripper fully, and learns the odds of each."""
    randomize: bool = False
    """Vary masses, friction, colours, lighting and camera poses. --env_kwargs randomization.mass=0.5 sets one."""


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """Training episodes.

    `Run.make_env` takes these. A config that inherits them has them as flags.
    """

    num_envs: Count = 512
    """Parallel training envs, on all ranks together."""
    partial_reset: bool = True
    """End a training episode at success."""
    partial_reset_until: StepCount | None = None
    """After this many env steps, episodes go on past success, so that the policy learns to stay there."""
    stagger_episodes: bool = False
    """Shorten each env's first episode by a different amount, so that every rollout sees all stages of the task."""
    reconfiguration_freq: Annotated[int, Between(0)] | None = None
    """Resets between rebuilds of the scene, for tasks whose objects vary."""

    def envs_of_one_rank(self) -> int:
        if self.num_envs % ranks.count():
            raise UsageError(
                f"--num_envs ({self.num_envs}) is shared among {ranks.count()} ranks, so it must be a multiple."
            )
        return self.num_envs // ranks.count()

    def check(self, task: BatchedEnv, env_kwargs: dict[str, Any]) -> None:
        """Raise unless this task can be trained on with these settings."""
        if task.reward_mode == "none" and "reward_mode" not in env_kwargs:
            raise UsageError(
                f"{task.env_kwargs['env_id']} has no dense reward, in ManiSkill or here. To train on success alone, "
                "which is rarely found by chance, add --env_kwargs reward_mode=sparse. --demos gives it a start."
            )
        if task.sim_backend == "physx_cuda" and self.reconfiguration_freq and self.partial_reset:
            raise UsageError(
                "physx_cuda rebuilds all its scenes together or not at all, so --reconfiguration_freq needs "
                "--no_partial_reset."
            )


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Demonstrations."""

    demos: str | None = None
    """A trajectory file to learn from, ours or ManiSkill's. It supplies the task and the control mode."""
    num_demos: Count | None = None
    """Use only this many of its successful episodes, the first ones."""


@dataclass(frozen=True, kw_only=True)
class MachineSettings:
    """The machine."""

    sim_backend: str = "auto"
    """mujoco_cpu, mujoco_warp, ManiSkill's physx_cpu or physx_cuda, or auto: MuJoCo if we have the task."""
    cuda: bool = True
    """Use an NVIDIA GPU if there is one."""
    device: str | None = None
    """cpu, cuda or cuda:N: for the networks, and for the simulator unless --sim_backend names a CPU one."""
    torch_deterministic: bool = True
    """Use cuDNN's deterministic algorithms."""
    tf32: bool = False
    """Multiply matrices in TF32 on a GPU."""
    num_threads: Annotated[int, Between(1, 1024)] | None = None
    """CPU threads for simulation, cameras and the critic. By default, all usable cores."""
    torch_threads: Annotated[int, Between(1, 1024)] | None = None
    """CPU threads within each of torch's operations. By default, as --num_threads."""


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    """The run's files."""

    exp_name: str | None = None
    """The run's name, and its folder under --run_dir. By default it is made from the task, seed and time."""
    run_dir: str = "runs"
    """The folder that holds the runs."""
    save_model: bool = True
    """Write checkpoints: at each evaluation, by the clock, and when the run is interrupted."""
    checkpoint_minutes: Positive = 5.0
    """The longest time between checkpoints."""
    keep_checkpoints: Annotated[int, Between(3)] = 5
    """How many of the latest to keep, beside best_ckpt.pt and final_ckpt.pt."""
    resume: str | None = None
    """A run's folder, to carry on exactly where it stopped; or `auto`, to start this command's run or carry it on."""


@dataclass(frozen=True, kw_only=True)
class TrackingSettings:
    """Weights & Biases."""

    track: bool = False
    """Also log to Weights & Biases."""
    wandb_project_name: str = "manibench"
    """The W&B project."""
    wandb_entity: str | None = None
    """The W&B team or user."""
    wandb_group: str = "PPO"
    """The W&B group."""


@dataclass(frozen=True, kw_only=True)
class RunConfig(TrackingSettings, FileSettings, MachineSettings, EvaluationSettings, DemoSettings, TaskSettings, ABC):
    """Methods and checkpoints.

    An algorithm's config is a frozen dataclass that inherits these flags. Each field that it adds is another flag, with
    the docstring below it as its help. It must set `algorithm` and `batch_size`.
    """

    algorithm: ClassVar[str]
    """Its name in folders and reports."""
    preset_versions: ClassVar[dict[str, int]] = {"tuned": 1}
    """The presets that it has. Raise a number whenever that preset's values or networks change."""
    takes_ranks: ClassVar[bool] = False
    """Whether it can run under `torchrun`. It must then average its gradients, as `GradientStep` does."""
    method_parts: ClassVar[tuple[str, ...]] = ()
    """Which of a `Method`'s losses, advantages and metrics it calls. One that has any other is refused."""
    derived: ClassVar[tuple[str, ...]] = ("batch_size", "num_iterations")
    """The properties that config.json holds beside the flags."""
    most_used: ClassVar[tuple[str, ...]] = ("env_id", "seed", "total_timesteps", "exp_name", "track", "resume")
    """The flags that --help lists first."""
    shown: ClassVar[tuple[str, ...]] = ("total_timesteps", "num_eval_envs", "eval_freq", "seed")
    """Those that a run prints as it starts."""
    size_flags: ClassVar[tuple[str, ...]] = ("num_eval_envs",)
    """Those to lower when memory runs out."""
    examples: ClassVar[tuple[str, ...]] = ()
    """For --help."""

    preset: Literal["tuned", "maniskill"] = "tuned"
    """`tuned`: our fastest way to solve the task. `maniskill`: ManiSkill's networks and defaults."""
    method: str | None = None
    """A name for what this run tries, by which `manibench report` lists it."""
    seed: Annotated[int, Between(0, 2**32 - 1)] = 1
    """Seeds the envs, the weights and the sampling."""
    total_timesteps: StepCount = 10_000_000
    """Env steps to train for, rounded down to whole iterations."""
    evaluate: bool = False
    """Only evaluate --checkpoint, and write test_videos/ beside it."""
    checkpoint: str | None = None
    """A checkpoint to evaluate, or to start from. It supplies the task and the network."""

    own_flags: Suppress[dict[str, Any]] = field(default_factory=dict)
    """The values of a `Method`'s fields."""
    given_flags: Suppress[list[str]] = field(default_factory=list, compare=False)
    """The names of the flags that the user set. The rest are the preset's."""

    def __post_init__(self) -> None:
        for name in field_types(type(self)):
            check_field(type(self), name, getattr(self, name))
        check_choice("--preset", self.preset, self.preset_versions)
        check_choice("--render_mode", self.render_mode, RENDER_MODES)
        if self.method is not None:
            check_name("--method", self.method)
        if self.include_depth and self.obs_mode != "rgb":
            raise UsageError("--include_depth applies only to ppo_rgb.py.")
        if self.privileged and (self.preset, self.obs_mode) != ("tuned", "rgb"):
            raise UsageError("--privileged applies only to RGB policies under --preset tuned.")
        if self.encoder is not None and (self.preset, self.obs_mode) != ("tuned", "rgb"):
            raise UsageError("--encoder applies only to RGB policies under --preset tuned.")
        if self.encoder is not None and self.privileged:
            raise UsageError("--privileged has an encoder of its own, so leave out one of it and --encoder.")
        if self.relative_poses and (self.preset, self.obs_mode) != ("tuned", "state"):
            raise UsageError("--relative_poses applies only to state policies under --preset tuned.")
        if self.two_way_gripper and (self.preset, self.algorithm) != ("tuned", "ppo"):
            raise UsageError("--two_way_gripper applies only to PPO under --preset tuned.")
        for name in self.env_kwargs.keys() & _SET_BY_FLAGS:
            source = "the script" if name == "obs_mode" else f"--{name}"
            raise UsageError(f"--env_kwargs cannot set {name}, which comes from {source}.")
        if self.evaluate and self.checkpoint is None:
            raise UsageError("--evaluate needs --checkpoint, such as runs/NAME/final_ckpt.pt.")
        if self.evaluate and self.stop_at_success is not None:
            raise UsageError("--stop_at_success ends training, so it cannot go with --evaluate.")
        if self.num_demos is not None and self.demos is None:
            raise UsageError("--num_demos needs --demos.")
        if self.demos is not None and self.evaluate:
            raise UsageError("--demos is for training, so it cannot go with --evaluate.")
        if self.evaluate and ranks.count() > 1:
            raise UsageError("--evaluate runs in one process. Start it without torchrun.")
        if ranks.count() > 1 and not self.takes_ranks:
            raise UsageError(f"{self.algorithm} runs in one process. Start it without torchrun.")
        if isinstance(self, EpisodeSettings):
            self.envs_of_one_rank()
        if not self.evaluate and self.num_iterations < 1:
            sizes = " x ".join(f"--{name} {getattr(self, name)}" for name in self.size_flags if "eval" not in name)
            raise UsageError(
                f"--total_timesteps is {self.total_timesteps:,}, but an iteration has {self.batch_size:,} samples"
                + (f" ({sizes})." if sizes else ".")
            )

    @classmethod
    def with_preset(cls, flags: dict[str, Any], sim_backend: str, device: torch.device) -> dict[str, Any]:
        """The given `flags`, with a preset's values for others. The rest get the fields' defaults.

        `sim_backend` is the chosen simulator, and `device` the networks'.
        """
        return flags

    @property
    def memory_advice(self) -> str:
        """What to tell the user when memory runs out."""
        flags = [f"--{name} ({getattr(self, name)})" for name in self.size_flags]
        return f"Lower {', '.join(flags)}{' or --image_size' if self.obs_mode == 'rgb' else ''}."

    @property
    def is_resumed(self) -> bool:
        """`auto` stays only where the run has not begun."""
        return self.resume not in (None, "auto")

    @classmethod
    def check_own_flags(cls, names: Iterable[str]) -> None:
        """Raise if a method's flag has the name of one of ours."""
        if taken := sorted(field_types(cls).keys() & set(names) | set(cls.derived) & set(names)):
            raise UsageError(f"--{taken[0]} is one of manibench's own flags. Give your method's another name.")

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The steps in one iteration. A run is saved, evaluated and resumed only between iterations."""

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size
