"""Which CUDA build of torch suits this machine's NVIDIA card and driver.

`./run` executes this file before anything is installed, so it imports only the standard library.
"""

import re
import subprocess
import sys

_PYPI_BUILD = "cu130"
"""What a plain `pip install torch` gives on Linux."""
_CUDA_12_DRIVER, _CUDA_13_DRIVER = 525, 580
_TURING, _BLACKWELL = 7.5, 10.0
"""Compute capabilities. CUDA 13 builds begin at the first, and the cu126 build ends before the second."""


def suitable_build() -> str | None:
    """The build for the newest card, such as "cu126". None without a card, or with a driver too old for any build."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return None
    cards = re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)$", answer, re.MULTILINE)
    driver, capability = max(((int(driver), float(capability)) for driver, capability in cards), default=(0, 0.0))
    if driver < _CUDA_12_DRIVER:
        return None
    if driver >= _CUDA_13_DRIVER and capability >= _TURING:
        return "cu130"
    return "cu129" if capability >= _BLACKWELL else "cu126"


def pip_arguments(version: str, build: str) -> list[str]:
    """What follows `pip install`. With the build in the version, pip replaces another build of the same release."""
    return [f"torch=={version}+{build}", "--extra-index-url", f"https://download.pytorch.org/whl/{build}"]


if __name__ == "__main__":
    version, build = sys.argv[1], suitable_build()
    print(f"torch=={version}" if build is None or build == _PYPI_BUILD else " ".join(pip_arguments(version, build)))
