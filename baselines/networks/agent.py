"""What an algorithm needs from a network."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from manibench.baselines.networks.distributions import Gaussian, TwoWayGrippers

Inputs = dict[str, Tensor]
"""`state` is float32 [n, state_size] and `rgb` uint8 [n, H, W, C]. Training may add `privileged`, like `state`.

`rgb` has three channels for each camera and then, with `include_depth`, one more for each: inverse depth as a byte.
Under `FrameStack`, the frames stand side by side in `state`, and count as further cameras in `rgb`."""


@dataclass(frozen=True)
class AgentSpec:
    """All that is needed to build a network. It is saved in the checkpoint."""

    preset: str
    action_size: int
    state_size: int
    """The size of everything in the observation but the images."""
    image_shape: tuple[int, int, int] | None = None
    """Height, width and channels, or None for a state policy."""
    include_state: bool = True
    """Whether the actor may read `state`."""
    privileged_size: int = 0
    """The size of the full state observation, if training may read it. Its first `state_size` columns are `state`."""
    gripper_velocities: tuple[int, ...] = ()
    """The state's columns that hold them, the task's `noisy_in_physx`, and the orientations in its `ball_poses`. The
    tuned networks ignore these: during a grasp PhysX reports up to 0.3 m/s for fingers that are at rest, so a policy
    that reads them does not transfer."""
    variance_floor: float = 1e-3
    """Added to each column's variance by the tuned networks' normalisers. With less, a cube that is lifted for the
    first time looks like nothing that the critic has seen."""
    encoder: str = "keypoints"
    """How the tuned network reads images when it has no privileged state: `keypoints`, `cnn` or `nature`; or in
    checkpoints before format 3, `patches`."""
    depth_channels: int = 0
    """How many of the image's channels, the last ones, are depth."""
    faintest_contrast: int = 260
    """The keypoint encoder ignores pixels with less, as nearly all of the table's grain has."""
    keypoints_by_colour: bool = True
    """Whether that encoder's filters read the pixels' colours. In checkpoints before format 4 they read contrasts."""
    gated_actor: bool = False
    """Whether the tuned networks' actor is a `GatedNetwork`. It is in runs that learn from demonstrations."""
    pose_columns: tuple[int, ...] = ()
    """With `--relative_poses`, the first column of each pose in `state`."""
    point_columns: tuple[int, ...] = ()
    """Likewise of each point, such as a goal."""
    two_way_actions: tuple[int, ...] = ()
    """With `--two_way_gripper`, the action's column of each gripper."""

    @property
    def reads_simulator_state(self) -> bool:
        """Whether any part of training does."""
        return self.image_shape is None or self.privileged_size > 0


@dataclass(frozen=True)
class Prediction:
    """What an agent's `forward` gives for n inputs."""

    mean: Tensor
    """[n, action_size]"""
    value: Tensor
    """[n]"""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """Scalars that are added to PPO's loss, and logged under `losses/`."""


class Agent(nn.Module):
    """A policy and a critic. A subclass defines `action_mean` and `value`.

    An agent with memory also sets `memory_size` and defines `remember`.
    """

    memory_size = 0
    learns_from_images = True
    """Whether the agent reads `rgb` again after `prepare`, so that a rollout must store the images."""
    _is_gripper: Tensor

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self.spec = spec
        self.actor_logstd = nn.Parameter(torch.full((1, spec.action_size), -0.5))
        if spec.two_way_actions:
            is_gripper = torch.tensor([column in spec.two_way_actions for column in range(spec.action_size)])
            self.register_buffer("_is_gripper", is_gripper, persistent=False)

    def prepare(self, inputs: Inputs, update_statistics: bool = False) -> Inputs:
        """Preprocessing that PPO's gradients do not pass through. The rollout stores the result."""
        return inputs

    def remember(self, inputs: Inputs, memory: Tensor) -> Tensor:
        """The memory [n, memory_size] after seeing prepared `inputs`. It is zero as an episode starts.

        `action_mean` and `value` then find it in `inputs["memory"]`.
        """
        raise NotImplementedError

    def hidden_layers(self) -> list[nn.Linear] | None:
        """The layers whose weights `--optimizer muon` trains with Muon. Adam trains everything else.

        With None they are guessed from their sizes, and the run prints the guess.
        """
        return None

    def action_mean(self, inputs: Inputs) -> Tensor:
        """[n, action_size]. It must work without `privileged`."""
        raise NotImplementedError

    def value(self, inputs: Inputs) -> Tensor:
        """[n]"""
        raise NotImplementedError

    def distribution(self, mean: Tensor, inputs: Inputs) -> Gaussian:
        """Of the actions, from the `action_mean` of these inputs."""
        if self.spec.two_way_actions:
            return TwoWayGrippers(mean, self.actor_logstd, self._is_gripper)
        return Gaussian(mean, self.actor_logstd)

    def best_action(self, inputs: Inputs) -> Tensor:
        """The distribution's mode."""
        return self.distribution(self.action_mean(inputs), inputs).mode()

    def forward(self, inputs: Inputs) -> Prediction:
        """Override this to share work between the actor and the critic, or to add losses."""
        return Prediction(self.action_mean(inputs), self.value(inputs))


def with_memory(agent: Agent, inputs: Inputs, memory: Tensor) -> tuple[Inputs, Tensor]:
    """The prepared inputs with the agent's new memory among them, and that memory. Without memory, nothing changes."""
    if not agent.memory_size:
        return inputs, memory
    remembered = agent.remember(inputs, memory)
    return inputs | {"memory": remembered}, remembered


MakeAgent = Callable[[AgentSpec], Agent]
