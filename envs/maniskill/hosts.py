"""Where drivers run. Every host takes and returns whole batches."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch

from manibench.envs.maniskill.driver import VULKAN_FIX, Driver
from manibench.envs.utils.errors import SimulationError, UsageError
from manibench.envs.utils.gpus import has_usable_gpu
from manibench.envs.utils.tensors import tree_map


def backend_arguments(device: torch.device) -> dict[str, Any]:
    """ManiSkill's names for simulating on `device`, and for rendering on a GPU wherever there is one."""
    if device.type == "cuda":
        return {"sim_backend": f"physx_cuda:{device.index}", "render_backend": str(device)}
    return {"sim_backend": "physx_cpu", "render_backend": "gpu" if has_usable_gpu() else "cpu"}


class LocalHost:
    """One batched ManiSkill env in this process."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], num_envs: int) -> None:
        self._driver = Driver(env_id, [], kwargs | {"num_envs": num_envs})
        self.description = self._driver.describe(None)

    def call(self, method: str, rows: dict[str, Any] | None = None, *arguments: Any) -> Any:
        """The results are copied: ManiSkill hands out views of buffers that it overwrites."""
        result = getattr(self._driver, method)(rows or {}, *arguments)
        return result if result is None else tree_map(lambda t: t.clone(memory_format=torch.contiguous_format), result)

    def close(self) -> None:
        self._driver.close(None)


class SerialHost:
    """Single ManiSkill envs in this process, one after another. A native crash in SAPIEN takes the process down."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], num_envs: int) -> None:
        self._worker = _Worker(list(range(num_envs)))
        gc.freeze()  # ManiSkill collects garbage whenever it builds a scene, and going through torch's takes longest.
        self.description = self._worker.build(env_id, [], kwargs)

    def call(self, method: str, rows: dict[str, Any] | None = None, *arguments: Any) -> Any:
        result = self._worker.operate(method, tree_map(torch.Tensor.numpy, rows or {}), arguments)
        return _joined([result], torch.from_numpy)

    def close(self) -> None:
        self.call("close")


class ProcessHost:
    """Worker processes with a few single ManiSkill envs each, which is all that PhysX can do on a CPU.

    A native crash in SAPIEN takes down only a worker, and becomes an error here.
    """

    def __init__(self, env_id: str, modules: list[str], kwargs: dict[str, Any], num_envs: int, workers: int) -> None:
        shares = np.array_split(np.arange(num_envs), min(workers, num_envs))
        # An env lives in one process, so each worker is a pool of its own.
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn, _start_worker, (share.tolist(),)) for share in shares]
        self._processes: list[BaseProcess] = []
        self._crash_advice = f"If Vulkan is missing: {VULKAN_FIX} `manibench doctor` checks it."
        try:
            others = set(multiprocessing.active_children())
            with _without_main_module():
                started = self._submit("build", env_id, modules, kwargs)
            self._processes = list(set(multiprocessing.active_children()) - others)
            self.description = self._results(started)[0]
        except BaseException:
            self.close()
            raise
        self._crash_advice = "If memory ran out, lower num_envs."

    def call(self, method: str, rows: dict[str, Any] | None = None, *arguments: Any) -> Any:
        if not self._pools:
            raise UsageError("This env is closed.")
        jobs = self._submit("operate", method, tree_map(torch.Tensor.numpy, rows or {}), arguments)
        return _joined(self._results(jobs), torch.from_numpy)

    def close(self) -> None:
        """Workers hold nothing that needs saving, and asking a busy one to stop could wait for ever."""
        for process in self._processes:
            process.kill()
        while self._pools:
            self._pools.pop().shutdown(cancel_futures=True)

    def _submit(self, *message: Any) -> list[Future]:
        with self._explained_deaths():
            return [pool.submit(_serve, *message) for pool in self._pools]

    def _results(self, jobs: list[Future]) -> list[Any]:
        with self._explained_deaths():
            return [job.result() for job in jobs]

    @contextlib.contextmanager
    def _explained_deaths(self) -> Iterator[None]:
        try:
            yield
        except BrokenProcessPool as error:
            ended = multiprocessing.connection.wait([process.sentinel for process in self._processes], timeout=5)
            dead = [process for process in self._processes if process.sentinel in ended]
            self.close()
            codes = [process.exitcode or 0 for process in dead]
            causes = ", ".join(signal.Signals(-code).name if code < 0 else f"exit code {code}" for code in codes)
            raise SimulationError(f"A ManiSkill worker process died ({causes}). {self._crash_advice}") from error


Host = LocalHost | SerialHost | ProcessHost


class _Worker:
    """Some single ManiSkill envs, by their indices in the batch."""

    def __init__(self, envs: list[int]) -> None:
        self._envs = envs

    def build(self, env_id: str, modules: list[str], kwargs: dict[str, Any]) -> dict[str, Any]:
        logging.getLogger("mani_skill ").addFilter(_is_not_about_initial_poses)  # The space is in its name.
        self._drivers = {index: Driver(env_id, modules, kwargs) for index in self._envs}
        return self._drivers[self._envs[0]].describe(None)

    def operate(self, method: str, rows: dict[str, Any], arguments: tuple[Any, ...]) -> Any:
        """Results travel as NumPy arrays: torch would pass each tensor through shared memory."""
        results = []
        for index, driver in self._drivers.items():
            result = getattr(driver, method)(tree_map(lambda a, i=index: torch.tensor(a[i : i + 1]), rows), *arguments)
            results.append(result if result is None else tree_map(lambda tensor: tensor.cpu().numpy(), result))
        return _joined(results, np.ascontiguousarray)


_this_worker: _Worker
"""Set only in a worker process."""


def _start_worker(envs: list[int]) -> None:
    global _this_worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    warnings.simplefilter("ignore")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Each core has a worker, so lavapipe needs no threads of its own.
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _this_worker = _Worker(envs)


def _exit_with_parent() -> None:
    """A pool's worker would otherwise wait for ever for a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(method: str, *arguments: Any) -> Any:
    try:
        return getattr(_this_worker, method)(*arguments)
    except UsageError:
        raise
    except Exception:
        raise SimulationError(f"ManiSkill failed in a worker process:\n{traceback.format_exc()}") from None


def _is_not_about_initial_poses(record: logging.LogRecord) -> bool:
    """Some of ManiSkill's own tasks earn this warning, once for each body of each env."""
    return not record.getMessage().startswith("No initial pose set")


def _joined(results: Any, convert: Any) -> Any:
    present = [result for result in results if result is not None]
    return tree_map(lambda *parts: convert(np.concatenate(parts)), *present) if present else None


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """A spawned process runs the user's script again to rebuild `__main__`, which our workers do not need."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
