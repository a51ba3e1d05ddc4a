"""`manibench check-gpu`"""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import tyro

from manibench.cli.check_gpu.compiling import compile_groups
from manibench.cli.check_gpu.privacy import make_postable
from manibench.cli.table import format_table
from manibench.envs import UsageError
from manibench.envs.backends import parse_device
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_choice, check_float, crash_cause
from manibench.envs.utils.files import check_writable, write_json, write_text
from manibench.envs.utils.kernel_cache import COMPILE_LIMIT_MINUTES, COMPILING_NOTICE
from manibench.envs.utils.machine import usable_cores

_UNTIMED_UNTIL = 0.5
_TIMED_UNTIL = {"training": 0.68, "rates": 0.81, "kernels": 0.88, "threads": 0.96}
"""The share of --minutes by which each part must end. What one leaves goes to the next."""
_MOST_SHARDS = 6


@dataclass(frozen=True)
class Options:
    """Check and time the GPU path, unattended, and write the findings to a folder that you can send us."""

    output: Path = Path("gpu-check")
    """A new folder for the findings."""
    device: str = "cuda"
    """cuda or cuda:N. With cpu, it is a tiny rehearsal on Warp's CPU device, whose speeds mean nothing."""
    tasks: tuple[str, ...] = ()
    """The tasks to compare with mujoco_cpu and with ManiSkill's pictures. By default, all."""
    compile_minutes: float = COMPILE_LIMIT_MINUTES
    """The limit for compiling kernels, which comes first. Those that were compiled stay cached."""
    minutes: float = 9
    """The time after compiling. A part that overruns its share is stopped. With fewer than 16 cores, give more."""


@dataclass(frozen=True)
class Job:
    name: str
    """Of its files."""
    part: str
    """A function of `parts.py`."""
    tasks: Sequence[str] = ()


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    seconds: float
    rows: list[dict[str, object]]


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    device = str(parse_device(options.device))
    tasks = [check_choice("--tasks", task, TASKS) for task in options.tasks] or sorted(TASKS)
    compile_seconds = 60 * check_float("--compile_minutes", options.compile_minutes, 0)
    seconds = 60 * check_float("--minutes", options.minutes, 0)
    folder = options.output.absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{options.output} already exists. Choose another --output.")
    check_writable(folder / "summary.md")
    folder.mkdir(parents=True, exist_ok=True)
    findings: list[Finding] = []

    def note(finding: Finding) -> None:
        print(f"{finding.name}: {finding.status}, after {finding.seconds:.0f} s", flush=True)
        findings.append(finding)
        _write_summary(folder, findings)

    def run_side_by_side(jobs: Sequence[Job], at_once: int, deadline: float) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            for finding in pool.map(lambda job: run_job(job, device, folder, deadline), jobs):
                note(finding)

    print(f"Preparing the simulator. {COMPILING_NOTICE}", flush=True)
    compiling = [Job(f"compiling_{i + 1}", "compiling", group) for i, group in enumerate(compile_groups(tasks))]
    began_compiling = time.monotonic()
    run_side_by_side(compiling, usable_cores(), began_compiling + compile_seconds)
    started = time.monotonic()
    print(
        f"Compiling took {(started - began_compiling) / 60:.1f} minutes. The rest takes at most {options.minutes:g}.",
        flush=True,
    )

    shards = min(len(tasks), _MOST_SHARDS, max(1, usable_cores() // 2))
    untimed = [Job("versions", "versions"), Job("self_test", "self_test"), Job("pictures", "pictures", tasks)]
    untimed += [Job(f"agreement_{i + 1}", "agreement", tasks[i::shards]) for i in range(shards)]
    run_side_by_side(untimed, len(untimed), started + _UNTIMED_UNTIL * seconds)
    for part, share in _TIMED_UNTIL.items():
        note(run_job(Job(part, part), device, folder, started + share * seconds))
    print(f"Wrote {options.output}. Start with summary.md.")
    if any(finding.status != "ok" for finding in findings):
        sys.exit(1)


def run_job(job: Job, device: str, folder: Path, deadline: float) -> Finding:
    """In a process of its own, since a fault in a kernel spoils CUDA for a whole process. Its rows so far stay."""
    started, rows_file, log = time.monotonic(), folder / f"{job.name}.jsonl", folder / f"{job.name}.log"
    command = [sys.executable, "-m", "manibench.cli.check_gpu.parts", job.part, device, str(rows_file), *job.tasks]
    try:
        code = _run(command, log, deadline - started)
    finally:
        for path in (log, rows_file, *(folder.glob("run*") if job.part == "training" else ())):
            make_postable(path, folder)
    status = "OUT OF TIME" if code is None else "ok"
    if code:
        status = f"FAILED, see {log.name}: {crash_cause(log.read_text(encoding='utf-8'), code)}"
    lines = rows_file.read_text().split("\n")[:-1] if rows_file.exists() else []  # The last may be cut short.
    rows = [json.loads(line) for line in lines]
    if status == "ok" and (failed := [row for row in rows if row.get("passed") is False]):
        status = "FAILED as is known" if all(row.get("known_cause") for row in failed) else "FAILED a check"
    return Finding(job.name, status, time.monotonic() - started, rows)


def _run(command: Sequence[str], log: Path, seconds: float) -> int | None:
    """The exit code, or None if it was stopped."""
    with (
        log.open("w") as output,
        psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            return process.wait(max(0.0, seconds))
        except psutil.TimeoutExpired:
            return None
        finally:
            _kill_with_children(process)


def _kill_with_children(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.Error):
                each.kill()


def _write_summary(folder: Path, findings: Sequence[Finding]) -> None:
    overview = format_table([{"part": each.name, "status": each.status, "seconds": each.seconds} for each in findings])
    tables = [f"## {each.name}\n\n{format_table(each.rows)}" for each in findings if each.rows]
    write_text(folder / "summary.md", "\n\n".join(["# manibench check-gpu", overview, *tables]) + "\n")
    results = {"format_version": 1, "parts": [asdict(each) for each in findings]}
    write_json(folder / "results.json", results)
