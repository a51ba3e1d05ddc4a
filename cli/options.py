"""The options that have one name and one meaning in every command that builds an env."""

from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from manibench.baselines.runs.flags import parse_env_kwargs
from manibench.envs import UsageError
from manibench.envs.utils.errors import check_int
from manibench.envs.world.randomization import with_randomize_flag

TaskId = Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="TASK")]

_SET_ELSEWHERE = {
    "env_id", "obs_mode", "control_mode", "render_mode", "num_envs", "sim_backend", "device", "num_threads",
    "episodes", "seed", "keep_failures", "policy",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    env_kwargs: Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...")] = ()
    """Other arguments of make(): a JSON object, or pairs such as max_episode_steps=80."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    num_threads: int | None = None
    """CPU threads for simulation and cameras. By default, all usable cores."""
    import_module: str | None = None
    """A module, or a .py file, that has your own task, agent or method."""

    def task_changes(self) -> dict[str, Any]:
        """The arguments of `make` that `--env_kwargs` gives."""
        changes = parse_env_kwargs(self.env_kwargs)
        for name in changes.keys() & _SET_ELSEWHERE:
            raise UsageError(f"--env_kwargs cannot set {name}, which comes from a file or from a flag of its own.")
        return changes

    def machine(self) -> dict[str, Any]:
        """The arguments of `make` that say where it runs."""
        threads = None if self.num_threads is None else check_int("--num_threads", self.num_threads, 1, 1024)
        return {"device": self.device, "num_threads": threads}


@dataclass(frozen=True, kw_only=True)
class NewEpisodeOptions(EnvOptions):
    """For a command that starts episodes of its own."""

    randomize: bool = False
    """Vary masses, friction, colours, lighting and camera poses. --env_kwargs randomization.mass=0.5 sets one."""

    def task_changes(self) -> dict[str, Any]:
        changes = super().task_changes()
        return with_randomize_flag(changes) if self.randomize else changes
