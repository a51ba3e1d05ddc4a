"""The arguments of `make` under which a trajectory's states and actions mean what they did in the recording."""

from collections.abc import Iterator, Mapping
from typing import Any

from manibench.envs import UsageError
from manibench.envs.native.settings import DEFAULT_CONTROL_FREQ
from manibench.envs.utils.errors import check_mapping
from manibench.envs.world.randomization import check_randomization


def control_freq(env_kwargs: Mapping[str, Any]) -> Any:
    return check_mapping("sim_config", env_kwargs.get("sim_config") or {}).get("control_freq", DEFAULT_CONTROL_FREQ)


def amounts_of_randomization(env_kwargs: Mapping[str, Any]) -> dict[str, float]:
    return check_randomization(env_kwargs.get("randomization") or False)


def check_conditions(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise if the arguments `wanted` have another rate, or other amounts of the randomisation that was recorded.

    They may add other kinds of randomisation.
    """
    then, now = amounts_of_randomization(recorded), amounts_of_randomization(wanted)
    first = {"control_freq": control_freq(recorded), "randomization": then}
    second = {"control_freq": control_freq(wanted), "randomization": {name: now.get(name, 0) for name in then}}
    if changed := list(differences(first, second)):
        raise UsageError(f"it was recorded with {'; '.join(changed)}. Keep the file's values, or record it again.")


def differences(first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """For each entry of nested dicts that differs: "NAME FIRST, not SECOND"."""
    for name in dict.fromkeys([*first, *second]):
        one, other = first.get(name), second.get(name)
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            yield from differences(one, other, f"{prefix}{name}.")
        elif one != other:
            yield f"{prefix}{name} {one!r}, not {other!r}"
