"""Whether the installed torch can run on a GPU. `torch.cuda.is_available()` says only that the driver answers."""

import re

import torch

from manibench.envs.utils.errors import say_once
from manibench.envs.utils.torch_build import pip_arguments, suitable_build


def has_usable_gpu() -> bool:
    """Whether torch can run on its current GPU. If it finds one that it cannot use, this says why, once."""
    if not torch.cuda.is_available():
        return False
    problem = missing_kernels(torch.cuda.current_device())
    if problem is not None:
        say_once(f"Running on the CPU, because {problem}")
    return problem is None


def missing_kernels(index: int) -> str | None:
    """If this build of torch has no kernels for a GPU, the sentences that say so and what to install."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # As in a ROCm build.
        return None
    major, minor = torch.cuda.get_device_capability(index)
    for kind, built_major, built_minor in built:
        # Machine code ("sm") runs within its major version. The driver compiles PTX ("compute") for any later card.
        if (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major):
            return None
    card = f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"
    advice = reinstall_advice() or "Install a build that has them, from https://pytorch.org/get-started/locally/."
    return f"torch {torch.__version__} has no kernels for the {card}. {advice}"


def reinstall_advice() -> str | None:
    """The command that installs torch's build for this machine's card, unless there is no card or it is installed."""
    version, _, installed = torch.__version__.partition("+")
    build = suitable_build()
    if build is None or build == installed:
        return None
    return f"This card and driver need another build: `pip install {' '.join(pip_arguments(version, build))}`."
