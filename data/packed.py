"""Episodes' small arrays, end to end in files that are mapped into memory. HDF5 is too slow to ask for each sample."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from manibench.envs import UsageError
from manibench.envs.utils.cache import cache_dir, writable
from manibench.envs.utils.files import Scratch
from manibench.envs.utils.tensors import leaves, tree_map


class PackedArrays:
    """`arrays` is shaped like each episode's nested dict. A pickled copy reads the same files, while they last."""

    def __init__(self, episodes: Iterable[dict[str, Any]]) -> None:
        scratch = Scratch(writable(cache_dir()) / "dataset")
        weakref.finalize(self, scratch.remove)
        self._folder = scratch.path
        self._folder.mkdir(mode=0o700)
        self._layout: dict[str, Any] = {}
        """For each array, its dtype and the shape of a row."""
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = []
            for episode in episodes:
                layout = tree_map(lambda array: (array.dtype.str, array.shape[1:]), episode)
                if not files:
                    self._layout = layout
                    files = [
                        stack.enter_context((self._folder / str(i)).open("wb")) for i, _ in enumerate(leaves(layout))
                    ]
                if layout != self._layout:
                    raise UsageError(f"The episodes hold different arrays: {self._layout}, and then {layout}.")
                for file, array in zip(
                    files, leaves(tree_map(lambda _, array: array, self._layout, episode)), strict=True
                ):
                    file.write(array.tobytes())
        self.arrays: dict[str, Any] | None = self._mapped()
        """None in a copy that has outlived the original."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arrays": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with contextlib.suppress(FileNotFoundError):
            self.arrays = self._mapped()

    def _mapped(self) -> dict[str, Any]:
        paths = (self._folder / str(i) for i, _ in enumerate(leaves(self._layout)))
        # A plain array is quicker to index than a `memmap`.
        return tree_map(
            lambda form: np.asarray(np.memmap(next(paths), form[0], "r")).reshape(-1, *form[1]), self._layout
        )
