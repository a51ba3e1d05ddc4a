"""A policy as one ONNX graph, preprocessing included."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from manibench.baselines.policies.policy import Policy
from manibench.envs import UsageError
from manibench.envs.utils.files import atomic_path

TOLERANCE = 1e-4


class _Flat(nn.Module):
    """The policy, with the entries of `FlattenRGBDObservationWrapper`'s observation as its arguments."""

    def __init__(self, policy: Policy, names: list[str]) -> None:
        super().__init__()
        self.policy = policy
        self._names = names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The action and, for an agent with memory, its next memory."""
        observation = dict(zip(self._names, inputs, strict=True))
        memory = observation.pop("memory", None)
        action, next_memory = self.policy.act(observation, memory)
        return (action,) if memory is None else (action, next_memory)


def export_onnx(policy: Policy, target: Path) -> float:
    """Returns the largest difference between onnxruntime's actions and the policy's, on random inputs."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise UsageError(f"ONNX export needs {', '.join(missing)}: pip install {' '.join(missing)}")
    import onnxruntime

    example, other = _random_inputs(policy, 2), _random_inputs(policy, 33)
    flat = _Flat(policy, list(example)).eval()
    with _quiet():
        program = torch.onnx.export(
            flat,
            tuple(example.values()),
            input_names=list(example),
            output_names=["action", "next_memory"] if "memory" in example else ["action"],
            dynamic_shapes=(tuple({0: "batch"} for _ in example),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["manibench_env_kwargs"] = json.dumps(policy.env_kwargs)
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: value.numpy() for name, value in other.items()})
    error = float(np.abs(np.hstack(outputs) - torch.hstack(flat(*other.values())).numpy()).max())
    if not error <= TOLERANCE:
        raise UsageError(f"The ONNX graph's actions differ from the policy's by {error:.2g}, so it was not written.")
    with atomic_path(target) as scratch:
        scratch.write_bytes(content)
    return error


def _random_inputs(policy: Policy, count: int) -> dict[str, Tensor]:
    spec, generator = policy.agent.spec, torch.Generator().manual_seed(count)
    inputs = {"state": 0.1 * torch.randn(count, spec.state_size, generator=generator)} if spec.include_state else {}
    if spec.image_shape is not None:
        height, width, channels = spec.image_shape
        depths = channels // 4 if policy.sees_depth else 0
        for name, size, high, dtype in (
            ("rgb", channels - depths, 256, torch.uint8),
            ("depth", depths, 2000, torch.int16),
        ):
            if size:
                inputs[name] = torch.randint(high, (count, height, width, size), generator=generator, dtype=dtype)
    if policy.agent.memory_size:
        inputs["memory"] = 0.1 * torch.randn(count, policy.agent.memory_size, generator=generator)
    return inputs


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
