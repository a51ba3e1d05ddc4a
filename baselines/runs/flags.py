"""A training script's command line."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tyro

from manibench.baselines.policies.method import Method, flag_values
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.help_page import help_page
from manibench.envs.utils.errors import SimulationError, UsageError

_MOST_NESTED = 100
_SIGPIPE = 13


def parse_flags(
    kind: type[RunConfig],
    shown: dict[str, Any],
    argv: Sequence[str] | None,
    prog: str | None,
    method: type[Method] | None,
) -> dict[str, Any]:
    """Only the flags that the command line names, with the method's under `own_flags`.

    `shown` are the values that --help gives as the defaults.
    """
    own = {} if method is None else flag_values(method)
    kind.check_own_flags(own)
    # A twin of the config without its checks: a flag's neighbours are not known until the preset has been chosen.
    twin: Any = dataclasses.make_dataclass(
        "Config",
        fields=[],
        bases=(kind,) if method is None else (kind, method),
        namespace={"__post_init__": lambda self: None, "__doc__": kind.__doc__},
        frozen=True,
    )
    default = twin(**shown)
    switches = {name for name, value in vars(default).items() if isinstance(value, bool)}
    if argv is None:  # A notebook's command line is its kernel's own.
        argv = [] if "ipykernel_launcher" in sys.argv[0] else sys.argv[1:]
    args = [_as_switch(word, switches) for word in argv]
    if not {"-h", "--help"}.isdisjoint(args):
        print(help_page(kind, vars(default), prog or f"python {sys.argv[0]}", method), flush=True)
        sys.exit(0)
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _ENV_KWARGS if info.type == dict[str, Any] else None)
    parsed = tyro.cli(twin, args=args, default=default, prog=prog, use_underscores=True, registry=registry)

    named = {_name_in(word) for word in args if word.startswith("--")}
    given = {name: value for name, value in vars(parsed).items() if name in named or f"no_{name}" in named}
    if "env_kwargs" in given:
        given["env_kwargs"] = parse_env_kwargs(given["env_kwargs"]["words"])
    if own_given := {name: given.pop(name) for name in own if name in given}:
        given["own_flags"] = own_given
    return given


def _name_in(word: str) -> str:
    return word[2:].partition("=")[0].replace("-", "_")


def _as_switch(word: str, switches: set[str]) -> str:
    """`wandb agent` writes --track=True and --anneal_lr=False."""
    name, value = _name_in(word), word.partition("=")[2].lower()
    if word.startswith("--") and name in switches and value in ("true", "false"):
        return f"--{name}" if value == "true" else f"--no_{name}"
    return word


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
        if word.count("[") + word.count("{") + word.partition("=")[0].count(".") > _MOST_NESTED:
            raise UsageError(f"--env_kwargs takes at most {_MOST_NESTED} lists and objects, got {word[:40]!r}...")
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
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as after `| head`. Python would complain again as it exits.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(128 + _SIGPIPE)
    except MemoryError:
        print("error: Memory ran out. Lower --num_envs, or the size of the images.", file=sys.stderr)
        sys.exit(1)
    except (UsageError, SimulationError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "signal", signal.SIGINT))
