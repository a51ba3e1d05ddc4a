"""A CUDA graph's rules, on a CPU: the recorded operations run again on the same memory, and no Python does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::lift_fresh")
"""On a GPU these wait for it, or copy from the host, which a capture forbids."""


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        indices = args[1] if operation.name().startswith(("aten::index.", "aten::index_put")) else ()
        if operation.name() in _WAITS or any(index is not None and index.dtype == torch.bool for index in indices):
            raise RuntimeError(f"{operation.name()} is not permitted when capturing")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.entries.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, recorded in self.entries:
            for held, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(held, torch.Tensor) and held is not new:
                    held.copy_(new)


def capture_on_tape(work):
    """In the place of `capture_on_cuda`, which also runs the work before it records it."""
    work()
    with Tape() as tape:
        result = work()
    return tape.replay, result
