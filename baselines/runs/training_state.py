"""Everything beside the weights that a run needs in order to carry on exactly."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from manibench.baselines import ranks
from manibench.baselines.policies.checkpoints import check_storable, on_cpu
from manibench.envs import UsageError
from manibench.envs.utils.files import atomic_path


class Stateful(Protocol):
    """Such as a module or an optimiser of torch's. Its state is made of tensors, plain values, lists and dicts."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class TrainingState:
    """This rank's generators, envs and kept objects. In a resumed run each is restored as it is added.

    `stored` is the `training` of the checkpoint at `source`.
    """

    def __init__(self, generator: torch.Generator, source: Path | None, stored: dict[str, Any] | None) -> None:
        self._generator = generator
        self._source = source
        self._stored = stored
        self._objects: dict[str, dict[Any, Stateful]] = {"envs": {}, "kept": {}, "large": {}}
        self._demos: str | None = None
        if stored is not None:
            with self._resuming():
                if len(stored["ranks"]) != ranks.count():
                    raise UsageError(f"it has {len(stored['ranks'])} ranks, and this run has {ranks.count()}")
                if len(stored["ranks"][ranks.index()]["generators"]["ours"]) != len(generator.get_state()):
                    raise UsageError(f"it did not learn on {generator.device.type}")

    def add(self, group: str, name: Any, kept: Stateful) -> None:
        """`group` is envs, kept or large."""
        if name in self._objects[group]:
            raise UsageError(f"The run already keeps something under the name {name}.")
        if not (hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")):
            raise UsageError(f"To be kept, {name} needs the methods state_dict() and load_state_dict(state).")
        self._objects[group][name] = kept
        if self._stored is None or self._source is None:
            return
        with self._resuming():
            if group == "large":
                states = torch.load(large_file(self._source), map_location="cpu", weights_only=True, mmap=True)
            else:
                states = self._stored["ranks"][ranks.index()][group]
            if name not in states:
                raise UsageError(f"it has no state for {name}")
            kept.load_state_dict(states[name])

    def note_demos(self, digest: str) -> None:
        self._demos = digest
        if self._stored is not None and self._stored["demos"] != digest:
            with self._resuming():
                raise UsageError("the file that --demos names has other episodes than when the run began")

    def restore_generators(self) -> None:
        """Last of all, as building anything may draw from them."""
        if self._stored is None:
            return
        generators = self._stored["ranks"][ranks.index()]["generators"]
        self._generator.set_state(generators["ours"])
        if "cpu" in generators:
            torch.set_rng_state(generators["cpu"])
        if "cuda" in generators:
            torch.cuda.set_rng_state(generators["cuda"], self._generator.device)

    def of_all_ranks(self) -> dict[str, Any]:
        """A checkpoint's `training`. Every rank must call this."""
        device = self._generator.device
        # Users' layers, such as dropout, draw from torch's global generators.
        generators = {"ours": self._generator.get_state(), "cpu": torch.get_rng_state()}
        generators |= {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        own = {"generators": generators, "envs": self._states("envs"), "kept": self._states("kept")}
        return {"ranks": dict(enumerate(ranks.gather(on_cpu(own)))), "demos": self._demos}

    def write_large(self, checkpoint: Path) -> None:
        """Straight to the file, as there may be no room for a copy in memory."""
        if self._objects["large"]:
            with atomic_path(large_file(checkpoint)) as scratch, scratch.open("wb") as file:
                torch.save(self._states("large"), file)

    def _states(self, group: str) -> dict[Any, Any]:
        states = {name: kept.state_dict() for name, kept in self._objects[group].items()}
        for name, state in states.items():
            check_storable(state, "A wrapper's state" if group == "envs" else f"The state of {name}")
        return states

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, RuntimeError, FileNotFoundError) as error:
            raise UsageError(
                f"Cannot resume from {self._source}: {error}. Start from its weights with --checkpoint."
            ) from error


def large_file(checkpoint: Path) -> Path:
    """This rank's `large_N.RANK.pt`, which goes with `ckpt_N.pt`."""
    return checkpoint.with_name(f"{checkpoint.stem.replace('ckpt', 'large')}.{ranks.index()}.pt")
