"""PushCube with a cube that cannot be found by one colour.

manibench ppo-rgb --import_module examples/cube_colours.py --env_id PushWoodenCube-v1 --encoder cnn --partial_reset
"""

from dataclasses import dataclass
from typing import ClassVar

from manibench.envs.tasks import Appearance, EpisodeRandom, World, register_task
from manibench.envs.tasks.tabletop.push_cube import PushCube

WOOD = (0.72, 0.225, 0.078)
"""Under the scene's lights, the cube's top then has the colour of the table around it."""


@register_task("PushWoodenCube-v1")
@dataclass(frozen=True, kw_only=True)
class PushWoodenCube(PushCube):
    """The cube has the table's colour."""

    instruction = "Push the cube onto the target."

    def appearance(self, world: World) -> Appearance:
        return Appearance(colors={"cube": world.constant(*WOOD).expand(world.num_envs, 3)})


@register_task("PushAnyCube-v1")
@dataclass(frozen=True, kw_only=True)
class PushAnyCube(PushCube):
    """The cube has a random colour in each episode."""

    instruction = "Push the cube onto the target."
    variables: ClassVar = {"color": 3}

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        super().reset(world, rng)
        world.set_variable("color", rng.uniform(3))

    def appearance(self, world: World) -> Appearance:
        return Appearance(colors={"cube": world.variable("color")})
