"""One picture of several envs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from manibench.envs.utils.errors import UsageError, check_choice, check_int
from manibench.wrappers.base import BatchedWrapper

DEFAULT_ENVS_SHOWN = 16


class RenderGrid(BatchedWrapper):
    """`render()` gives one uint8 image [H, W, 3], on the CPU, with the chosen envs in rows. Only those are drawn.

    Args:
        env_idx: the envs to show. By default, the first 16.
        cameras: the cameras to show. By default, those of the env's `render_mode`.
        captions: write each env's step, last reward and success on its tile.
        columns: tiles in a row. By default the grid is about square.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        env_idx: Sequence[int] | Tensor | None = None,
        cameras: Sequence[str] | None = None,
        captions: bool = False,
        columns: int | None = None,
    ) -> None:
        super().__init__(env)
        self.env_idx = self.base_env.indices(
            range(min(self.num_envs, DEFAULT_ENVS_SHOWN)) if env_idx is None else env_idx
        )
        if len(self.env_idx) == 0:
            raise UsageError("env_idx is empty, so there is nothing to show.")
        if cameras is None and env.render_mode is None:
            raise UsageError("There is nothing to show. Pass render_mode='rgb_array' to make(), or name the cameras.")
        known = self.base_env.camera_names("all")
        self.cameras = None if cameras is None else [check_choice("camera", name, known) for name in cameras]
        self.captions, count = captions, len(self.env_idx)
        self.columns = math.ceil(count / math.isqrt(count)) if columns is None else check_int("columns", columns)
        self.caption_size = 8
        self._shows_everything = cameras is None and self.env_idx.tolist() == list(range(self.num_envs))
        self._rewards = torch.zeros(self.num_envs, dtype=torch.float32, device=self.device)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, options)
        self._rewards.index_fill_(0, self.base_env.indices((options or {}).get("env_idx")), 0)
        return result

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = super().step(action)
        self._rewards.copy_(torch.as_tensor(result[1]))
        return result

    def render(self) -> Any:
        # Going through the inner wrappers keeps whatever they draw, but they can only render every env.
        return self.arrange(self.env.render(), self.env_idx) if self._shows_everything else self.draw(self.env_idx)

    def draw(self, env_idx: Sequence[int] | Tensor, cameras: Sequence[str] | None = None) -> Tensor:
        """As `render`, for other envs or cameras."""
        env_idx = self.base_env.indices(env_idx)
        return self.arrange(self.base_env.render_envs(env_idx, cameras or self.cameras), env_idx)

    def arrange(self, tiles: Any, env_idx: Sequence[int] | Tensor) -> Tensor:
        """One picture from the envs' `tiles` [len(env_idx), H, W, 3], with their captions."""
        tiles = torch.as_tensor(tiles).cpu().numpy()
        tiles = tiles.reshape(-1, *tiles.shape[-3:])  # `CPUGymWrapper` drops the batch axis.
        count, height, width, _ = tiles.shape
        self.caption_size = max(8, height // 26)
        columns = self.columns if count == len(self.env_idx) else min(count, self.columns)
        grid = np.zeros((math.ceil(count / columns) * height, columns * width, 3), np.uint8)
        captions = self._caption_texts(env_idx) if self.captions else []
        for position, tile in enumerate(tiles):
            row, column = divmod(position, columns)
            cell = grid[row * height : (row + 1) * height, column * width : (column + 1) * width]
            cell[:] = tile
            if captions:
                text, solved = captions[position]
                write_caption(cell, text, self.caption_size, highlighted=solved)
        return torch.from_numpy(grid)

    def _caption_texts(self, env_idx: Any) -> list[tuple[str, bool]]:
        success = self.base_env.evaluate().get("success", torch.zeros_like(self._rewards, dtype=torch.bool))
        columns = [values[env_idx].tolist() for values in (self.base_env.elapsed_steps, self._rewards, success)]
        return [
            (f"step {step}   reward {reward:.2f}" + ("   success" if solved else ""), solved)
            for step, reward, solved in zip(*columns, strict=True)
        ]


def write_caption(
    picture: np.ndarray, text: str, size: int, highlighted: bool = False, at_the_bottom: bool = False
) -> None:
    """In a left corner of the picture [H, W, 3], on black. `size` is the font's, in pixels."""
    strip = picture[-2 * size :] if at_the_bottom else picture[: 2 * size]
    strip = strip[:, : size * len(text)]
    image = Image.fromarray(strip)
    draw, corner = ImageDraw.Draw(image), (size // 3, size // 4)
    left, top, right, bottom = draw.textbbox(corner, text, font=_font(size))
    draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), fill=(0, 0, 0))
    draw.text(corner, text, fill=(120, 255, 140) if highlighted else (255, 255, 255), font=_font(size))
    strip[:] = np.asarray(image)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
