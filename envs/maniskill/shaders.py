"""Makes ManiSkill's pictures on a software Vulkan driver as lit as they are meant to be.

A mesh without a normal map has zero tangents, which normalise to NaN. SAPIEN's shaders multiply them by zero, and on
lavapipe the NaN survives, so that such meshes get only ambient light. A copy of the shaders leaves that product out.
"""

import importlib
import importlib.metadata
import importlib.resources
from pathlib import Path

from manibench.envs.utils.cache import cache_dir, writable
from manibench.envs.utils.files import atomic_path

_THROUGH_TANGENTS, _NORMAL_ALONE = b"inTbn * vec3(0, 0, 1)", b"inTbn[2]"


def use_lit_shaders() -> None:
    """Point SAPIEN at a corrected copy in the cache. The installed files stay as they are."""
    installed = Path(str(importlib.resources.files("sapien") / "vulkan_shader"))
    folder = writable(cache_dir()) / f"shaders-{importlib.metadata.version('sapien')}"
    for source in filter(Path.is_file, installed.rglob("*")):
        copy, code = (
            folder / source.relative_to(installed),
            source.read_bytes().replace(_THROUGH_TANGENTS, _NORMAL_ALONE),
        )
        if not copy.exists() or copy.read_bytes() != code:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(copy) as scratch:  # Workers do this at the same time.
                scratch.write_bytes(code)
    importlib.import_module("sapien").pysapien.render._internal_set_shader_search_path(str(folder))
