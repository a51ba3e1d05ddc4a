"""Replays a function of tensors as a CUDA graph: one launch in place of hundreds."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.envs.utils.tensors import leaves, owned, tree_map

Tensors = dict[str, Any]
"""Nested dicts of tensors."""

Capture = Callable[[Callable[[], Tensors]], tuple[Callable[[], None], Tensors]]
"""Records some work. It gives a function that replays it, and the tensors into which that writes the work's result."""

_TOLERANCE = 1e-2
"""Of the size of a result, or of a change in the state. A GPU's sums are not always made in the same order."""


def capture_on_cuda(work: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
    """The only part of this module that needs a GPU."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            work()  # Libraries make their workspaces for this stream, and the work its constants.
            with _no_waiting():  # A capture that fails half-way can spoil torch's generator, so look first.
                work()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = work()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, result


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: Tensors
    result: Tensors
    uses: int = 0


class Graphed:
    """Calls `function(inputs)` through a graph for each shape of inputs, or plainly if not `enabled`.

    A graph repeats the tensor operations that it recorded, and no Python. So at its first use, and again whenever its
    uses have doubled, the function is run plainly too. If capture fails or the two differ, that is reported once, and
    the function is run plainly from then on.

    Args:
        what: the function's name in that report.
        function: it may read its inputs, and read and write tensors that stay where they are.
        state: gives all the tensors that the function writes to.
    """

    def __init__(
        self,
        what: str,
        function: Callable[[Tensors], Tensors],
        state: Callable[[], Sequence[Tensor]],
        enabled: bool,
    ) -> None:
        self._what = what
        self._function = function
        self._state = state
        self._capture: Capture | None = capture_on_cuda if enabled else None
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        if self._capture is None:
            return self._function(inputs)
        shapes = tuple(leaf.shape for leaf in leaves(inputs))
        graph = self._graphs.get(shapes)
        if graph is None or graph.uses.bit_count() == 1:
            return self._checked(inputs, shapes, self._capture)
        return self._replay(graph, inputs)

    def _replay(self, graph: _Graph, inputs: Tensors) -> Tensors:
        tree_map(Tensor.copy_, graph.inputs, inputs)
        graph.replay()
        graph.uses += 1
        return owned(graph.result)

    def _checked(self, inputs: Tensors, shapes: tuple[torch.Size, ...], capture: Capture) -> Tensors:
        """The plain function's result and effects, once the graph's have been compared with them."""
        state = [tensor.detach() for tensor in self._state()]
        before = [tensor.clone() for tensor in state]
        try:
            if shapes not in self._graphs:
                held = owned(inputs)
                with _undone(state, before):
                    replay, result = capture(lambda: self._function(held))
                self._graphs[shapes] = _Graph(replay, held, result)
            with _undone(state, before):
                replayed = self._replay(self._graphs[shapes], inputs)
                replayed_changes = _changes(state, before)
        except RuntimeError as error:
            self._give_up(f"it cannot be captured ({str(error).strip().splitlines()[0]})")
        result = self._function(inputs)  # Not while the error lives: it holds autograd's nodes for another stream.
        if self._capture is None:
            return result
        expected = [*leaves(result), *_changes(state, before)]
        if not _agree([*leaves(replayed), *replayed_changes], expected):
            self._give_up("its graph gives other results, as it would if Python decided or counted something in it")
        return result

    def _give_up(self, reason: str) -> None:
        print(f"{self._what} goes on without CUDA graphs, and slower, because {reason}.", file=sys.stderr)
        self._capture = None
        self._graphs.clear()


@contextlib.contextmanager
def _undone(state: Sequence[Tensor], before: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards the state is as before, and so are the global generators, from which dropout draws."""
    try:
        with torch.random.fork_rng(devices=list({tensor.device for tensor in state if tensor.is_cuda})):
            yield
    finally:
        for tensor, earlier in zip(state, before, strict=True):
            tensor.copy_(earlier)


def _changes(state: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.double() - earlier.double() for tensor, earlier in zip(state, before, strict=True)]


def _agree(got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return False
    pairs = ((first.float(), second.float()) for first, second in zip(got, expected, strict=True))
    verdicts = [(first - second).norm() <= _TOLERANCE * second.norm() + 1e-6 for first, second in pairs]
    return bool(torch.stack(verdicts).all())
