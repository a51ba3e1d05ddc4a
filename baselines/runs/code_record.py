"""Which code made a run: digests of our package and of the user's files, and what git says of them."""

import functools
import hashlib
import inspect
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manibench.envs.utils.user_modules import imported_modules

Namespace = dict[str, Any]
"""A module's globals."""

_BASELINES = Path(__file__).resolve().parents[1]
_PACKAGES = [_BASELINES.parent / name for name in ("baselines", "data", "envs", "wrappers")]
_SOURCE_SUFFIXES = (".py", ".h", ".c", ".cpp")
_FRAMEWORKS = ("manibench", "torch", "gymnasium", "mani_skill", *sys.stdlib_module_names)
_INSTALLED = [Path(each).resolve() for each in (*sysconfig.get_paths().values(), site.getusersitepackages())]


@dataclass(frozen=True)
class Code:
    package: str
    """A digest of our source."""
    files: dict[Path, str]
    """The same for each of the user's files. Code from a notebook has the name of its module."""

    @property
    def digest(self) -> str:
        """It does not depend on where the files lie, or on their names."""
        return _digest(" ".join([self.package, *sorted(set(self.files.values()))]).encode())

    def describe(self) -> tuple[dict[str, Any], str]:
        """What config.json holds; and the uncommitted changes to these files, as a patch."""
        checkouts = {"manibench": _PACKAGES} | {path.name: [path] for path in self.files if path.is_file()}
        found = {name: _git_state(paths) for name, paths in checkouts.items() if not _is_installed(paths[0])}
        git = {name: state for name, state in found.items() if state is not None}
        described = {
            "digest": self.digest,
            "package": self.package,
            "files": {path.name: digest for path, digest in self.files.items()},
            "git": {name: {"commit": commit, "edited": bool(diff)} for name, (commit, diff) in git.items()},
        }
        return described, "".join(diff for _, diff in git.values())


def code_behind(script: Namespace, parts: Iterable[Any]) -> Code:
    """Of the script, of the modules that define these objects, and of the user's modules that those import."""
    named = (_namespace_of(each) for part in parts for each in _definitions(part))
    pending = [script, *named, *map(vars, imported_modules.values())]
    files: dict[Path, str] = {}
    for namespace in pending:
        if is_users(namespace) and (path := _path_of(namespace)) not in files:
            values = list(namespace.values())
            defined = [each for each in values if _is_definition(each) and _namespace_of(each) is namespace]
            files[path] = _source_digest(path, tuple(defined))
            imported = (_namespace_of(each) for each in values if _is_definition(each) or inspect.ismodule(each))
            pending += [each for each in imported if "__file__" in each and not _is_installed(_path_of(each))]
    return Code(_package_digest(), files)


def module_to_import(part: Any) -> str | None:
    """What `--import_module` takes for the module that defines this. None if it is not the user's.

    Raises a `ValueError` if another process cannot import it.
    """
    namespace = _namespace_of(next(iter(_definitions(part))))
    if not is_users(namespace):
        return None
    for given, module in imported_modules.items():
        if vars(module) is namespace:
            return given
    path, name = _path_of(namespace), namespace["__name__"]
    if not path.is_file():
        raise ValueError("move your method or task to a .py file")
    if name == "__main__" and b"__main__" not in path.read_bytes():
        raise ValueError(f'put the training in {path.name} under `if __name__ == "__main__":`')
    return name if "." in name else str(path)


def is_users(namespace: Namespace) -> bool:
    """Whether the module is neither ours nor a framework's."""
    if not namespace or namespace.get("__name__", "").partition(".")[0] in _FRAMEWORKS:
        return False
    return not any(_path_of(namespace).is_relative_to(package) for package in _PACKAGES)


def is_edited_script(script: Namespace) -> bool:
    """Whether it is neither one of ours, as committed, nor a plain copy of that."""
    path = _path_of(script)
    if not path.is_file():
        return True
    original = {_file_digest(each): each for each in _BASELINES.glob("*.py")}.get(_file_digest(path))
    if original is None:
        return True
    state = None if _is_installed(original) else _git_state([original])
    return state is not None and bool(state[1])


def script_name(script: Namespace) -> str | None:
    """None for one of ours."""
    return _path_of(script).name if is_users(script) else None


def _definitions(part: Any) -> Iterable[Any]:
    """The functions and classes in which an object's behaviour is written."""
    if isinstance(part, functools.partial):
        return _definitions(part.func)
    if inspect.isfunction(part) or inspect.ismethod(part):
        return [part]
    return (part if inspect.isclass(part) else type(part)).__mro__


def _is_definition(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.isclass(value)


def _namespace_of(value: Any) -> Namespace:
    if inspect.ismodule(value):
        return vars(value)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return getattr(inspect.unwrap(value), "__globals__", {})
    return getattr(sys.modules.get(value.__module__), "__dict__", {})


def _path_of(namespace: Namespace) -> Path:
    file = namespace.get("__file__")
    return Path(file).resolve() if file else Path(namespace.get("__name__", ""))


def _is_installed(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _INSTALLED if folder != Path(sys.prefix).resolve())


@functools.cache
def _package_digest() -> str:
    paths = sorted(path for package in _PACKAGES for path in package.rglob("*") if path.suffix in _SOURCE_SUFFIXES)
    return _digest(" ".join(map(_file_digest, paths)).encode())


@functools.cache
def _source_digest(path: Path, definitions: tuple[Any, ...]) -> str:
    """Cached by the definitions, as a file that is edited while a process runs changes nothing until it is reloaded."""
    if path.is_file():
        return _file_digest(path)
    members = (member for each in definitions for member in (vars(each).values() if inspect.isclass(each) else [each]))
    return _digest(repr([_meaning(each.__code__) for each in members if inspect.isfunction(each)]).encode())


def _meaning(code: Any) -> Any:
    """A notebook's function, without the place and the cell at which it was defined."""
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return (code.co_code, code.co_names, [*map(_meaning, code.co_consts)]) if inspect.iscode(code) else code


def _file_digest(path: Path) -> str:
    return _digest(b"\n".join(path.read_bytes().splitlines()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _git_state(paths: list[Path]) -> tuple[str, str] | None:
    """The commit, and the paths' difference from it. None if there is no git, or it does not track them."""

    def git(*words: str | Path) -> str:
        command = ["git", "--literal-pathspecs", "--no-optional-locks", *words]
        return subprocess.check_output(
            command, cwd=paths[0].parent, stderr=subprocess.DEVNULL, encoding="utf-8", errors="replace"
        )

    try:
        git("ls-files", "--error-unmatch", "--", *paths)
        return git("rev-parse", "HEAD").strip(), git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *paths)
    except (OSError, subprocess.CalledProcessError):
        return None
