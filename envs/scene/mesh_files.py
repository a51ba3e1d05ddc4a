"""Opens mesh files. Callers cache what they derive, so that a warm start does not even import trimesh."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from manibench.envs.utils.errors import UsageError


class Neighbours(dict[str, bytes]):
    """Gives trimesh the files that a mesh file names, such as materials and textures, and notes which it asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.asked: list[str] = []

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, name: str) -> bytes:
        written = PureWindowsPath(name.strip())  # It takes both kinds of slash.
        for relative in (written.as_posix(), written.name):  # Exporters often write a path of their own machine.
            self.asked.append(relative)
            if (self._folder / relative).is_file():
                return (self._folder / relative).read_bytes()
        raise FileNotFoundError(name)

    get = __getitem__  # type: ignore[assignment]


def read_meshes(path: Path, neighbours: Neighbours, **options: Any) -> list[Any]:
    """The file's `trimesh.Trimesh`es, each where the file places it, and in the file's unit of length if it has one."""
    import trimesh

    with reading(path), path.open("rb") as file:
        scene = trimesh.load_scene(file, file_type=path.suffix[1:].lower(), resolver=neighbours, **options)
        meshes: list[Any] = [mesh for mesh in scene.dump() if len(getattr(mesh, "faces", ()))]
        if path.suffix.lower() == ".dae":
            meshes = [mesh.convert_units("meters") for mesh in meshes]
    if not meshes:
        raise UsageError(f"The mesh file {path} holds no triangles.")
    return meshes


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each of trimesh's loaders fails in its own way.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"The mesh file {path} is not a solid in a format that trimesh reads: {cause}") from error
