"""`manibench doctor`"""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tyro

from manibench.cli.probes import PROBES

_SECONDS_PER_PROBE = 3600  # Long enough to compile MuJoCo Warp's kernels for a GPU.


@dataclass(frozen=True)
class Options:
    """Check this machine. The exit status is 1 only if something that the README's command needs is broken."""


def main(argv: Sequence[str], prog: str) -> None:
    tyro.cli(Options, args=argv, prog=prog)
    broken = False
    with ThreadPoolExecutor(2) as pool:
        for (name, probe), (status, detail) in zip(PROBES.items(), pool.map(run_probe, PROBES), strict=True):
            print(f"{status:7} {name:11} {detail}", flush=True)
            if status != "ok":
                print(f"{'':19} fix: {probe.fix}", flush=True)
            elif name == "cuda":
                print(f"{'':19} The next check compiles GPU kernels, which takes minutes the first time.", flush=True)
            broken |= probe.essential and status != "ok"
    if broken:
        sys.exit(1)


def run_probe(name: str) -> tuple[str, str]:
    """The status and what was found. In its own process, a native crash or a hang is one more finding."""
    command = [sys.executable, "-m", "manibench.cli.probes", name]
    try:
        process = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            timeout=_SECONDS_PER_PROBE,
        )
    except subprocess.TimeoutExpired:
        return "FAILED", f"no answer after {_SECONDS_PER_PROBE} s"
    for line in process.stdout.splitlines():
        if line.startswith("verdict "):
            status, detail = json.loads(line.removeprefix("verdict "))
            return status, detail
    code = process.returncode
    cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
    return "FAILED", " ".join([f"the check crashed ({cause}).", *process.stderr.strip().splitlines()[-1:]])
