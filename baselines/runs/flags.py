"""The PPO scripts' command line."""

import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tyro

from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.presets import configure
from manibench.envs.utils.errors import SimulationError, UsageError


def parse_args(obs_mode: str, argv: Sequence[str] | None = None, prog: str | None = None) -> Config:
    """The settings that the command line asks for, for `obs_mode` "state" or "rgb"."""
    args = list(sys.argv[1:] if argv is None else argv)
    # A twin of Config without its checks: a flag's neighbours are not known until the preset has been chosen.
    shown = vars(configure(obs_mode=obs_mode, cuda=False)) | {"cuda": True}  # --help must not test the GPU.
    unchecked = type("Config", (Config,), {"__post_init__": lambda self: None, "__doc__": Config.__doc__})
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _ENV_KWARGS if info.type == dict[str, Any] else None)
    default = unchecked(**shown)
    parsed = tyro.cli(unchecked, args=args, default=default, prog=prog, use_underscores=True, registry=registry)
    named = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    given = {f.name: getattr(parsed, f.name) for f in dataclasses.fields(Config) if {f.name, f"no_{f.name}"} & named}
    if "env_kwargs" in given:
        given["env_kwargs"] = parse_env_kwargs(given["env_kwargs"]["words"])
    return configure(**{"obs_mode": obs_mode} | given)


_ENV_KWARGS: Any = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="JSON | KEY=VALUE ...",
    instance_from_str=lambda words: {"words": words},
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)


def parse_env_kwargs(words: Sequence[str]) -> dict[str, Any]:
    """From JSON objects and KEY=VALUE pairs. Dots in a key nest it, and a value that is not JSON is a string."""
    result: dict[str, Any] = {}
    for word in words:
        if word.lstrip().startswith("{"):
            try:
                result |= json.loads(word)
            except json.JSONDecodeError as error:
                raise UsageError(f"--env_kwargs {word!r} is not JSON: {error}. Names need double quotes.") from None
            continue
        key, equals, text = word.partition("=")
        *parents, name = key.strip().split(".")
        level = result
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not equals or not name or not isinstance(level, dict):
            raise UsageError(f"--env_kwargs takes a JSON object or pairs such as max_episode_steps=80, got {word!r}.")
        try:
            level[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except json.JSONDecodeError:
            level[name] = text
    return result


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with one message, and no traceback, on an error that is not a bug."""
    try:
        yield
    except (UsageError, SimulationError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "signal", signal.SIGINT))
