"""Writes the README's clip of pretrained policies at work: `python docs/make_clip.py`."""

import itertools
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from manibench.baselines import load_policy
from manibench.baselines.evaluation.episodes import Player
from manibench.envs import make
from manibench.envs.tasks import look_at

_VIEWS = {
    "PickCube-v1": ((0.36, 0.8, 0.6), (-0.23, 0.0, 0.35)),
    "StackCube-v1": ((0.34, 0.76, 0.56), (-0.22, 0.0, 0.31)),
    "PegInsertionSide-v1": ((0.42, -0.72, 0.6), (-0.2, 0.05, 0.32)),
    "TwoRobotPickCube-v1": ((1.35, 0.85, 0.85), (0.0, 0.13, 0.38)),
    "RotateValveLevel0-v1": ((0.25, 0.42, 0.27), (0.0, 0.0, 0.16)),
    "SO100GraspCube-v1": ((0.38, 0.45, 0.25), (0.19, 0.0, 0.13)),
}
"""Each camera's eye and target, from which the whole robot is in view."""
_SIZE, _COLUMNS, _STEPS = 256, 3, 80


def film(env_id: str) -> list[Image.Image]:
    """Every other step of seed 0's episode. A shorter one stands still at its end."""
    policy, pose = load_policy(f"pretrained:{env_id}"), look_at(*_VIEWS[env_id])
    camera = {"width": _SIZE, "height": _SIZE, "fov": 1.0, "pose": [*pose.p, *pose.q]}
    with make(**policy.env_kwargs, device="cpu", render_mode="rgb_array", human_render_camera_configs=camera) as env:
        player = Player(env, policy)
        player.reset(seed=0)
        steps = itertools.islice(player.steps(), min(_STEPS, env.max_episode_steps))
        frames: list[torch.Tensor] = [env.render()[0] for _ in steps]
    images = [Image.fromarray(frames[min(step, len(frames) - 1)].numpy()) for step in range(0, _STEPS, 2)]
    for image in images:
        ImageDraw.Draw(image).text((6, 4), env_id, font_size=14, fill=(20, 30, 50))
    return images


def main() -> None:
    sheets = []
    for tiles in zip(*map(film, _VIEWS), strict=True):
        sheets.append(Image.new("RGB", (_COLUMNS * _SIZE, len(tiles) // _COLUMNS * _SIZE)))
        for index, tile in enumerate(tiles):
            sheets[-1].paste(tile, (index % _COLUMNS * _SIZE, index // _COLUMNS * _SIZE))
    palette = sheets[0].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)  # It keeps small objects' colours.
    first, *others = (sheet.quantize(palette=palette, dither=Image.Dither.NONE) for sheet in sheets)
    first.save(Path(__file__).with_name("clip.gif"), save_all=True, append_images=others, duration=100, loop=0)


if __name__ == "__main__":
    main()
