"""The pictures of a run's videos."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from PIL import Image
from torch import Tensor

from manibench.wrappers.render import RenderGrid, write_caption


class VideoGrid(RenderGrid):
    """A `RenderGrid` with a `title`. Beside the view for people, it enlarges the sensors' images and names them."""

    def __init__(self, env: gymnasium.Env, env_idx: Sequence[int]) -> None:
        super().__init__(env, env_idx, captions=True)
        self.title = ""
        """Written in the corner of each frame."""
        self._viewers = self.base_env.camera_names("rgb_array")
        self._sensors = self.base_env.camera_names("sensors")

    def render(self) -> Any:
        if self.render_mode == "all" and self._viewers and self._sensors:
            frame = self.arrange(self._tiles(), self.env_idx)
        else:
            frame = super().render()
        if self.title:
            write_caption(frame.numpy(), self.title, size=self.caption_size, at_the_bottom=True)
        return frame

    def _tiles(self) -> np.ndarray:
        """[envs, height, width, 3]. The sensors fill columns that are as tall as the view."""
        base = self.base_env
        view = base.render_envs(self.env_idx, self._viewers).cpu().numpy()
        pictures = [
            (self._label(name, kind, images), images.cpu().numpy())
            for name, kinds in base.pictures(self.env_idx, self._sensors).items()
            for kind, images in kinds.items()
        ]
        count, height, left, _ = view.shape
        rows = math.ceil(math.sqrt(len(pictures)))
        side = height // rows
        tiles = np.zeros((count, height, left + side * math.ceil(len(pictures) / rows), 3), np.uint8)
        tiles[:, :, :left] = view
        for position, (label, images) in enumerate(pictures):
            column, row = divmod(position, rows)
            cells = tiles[:, row * side : (row + 1) * side, left + column * side : left + (column + 1) * side]
            for cell, image in zip(cells, images, strict=True):
                _enlarge(image, cell)
                write_caption(cell, label, size=max(8, side // 28))
        return tiles

    def _label(self, camera: str, kind: str, images: Tensor) -> str:
        sees = "rgb" in self.base_env.obs_mode
        return f"{'policy sees' if sees else 'not observed:'} {camera} {kind}, {images.shape[2]} x {images.shape[1]}"


def _enlarge(image: np.ndarray, cell: np.ndarray) -> None:
    """Fit the image into the square cell, with its pixels left sharp."""
    height, width = (max(1, size * len(cell) // max(image.shape[:2])) for size in image.shape[:2])
    cell[:height, :width] = Image.fromarray(image).resize((width, height), Image.Resampling.NEAREST)
