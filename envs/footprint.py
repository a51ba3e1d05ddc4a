"""How much memory an env will take, in bytes, by what it is for.

The rates for `mujoco_cpu` and PhysX were measured. Those for `mujoco_warp` are low guesses, never checked on a GPU.
"""

from manibench.envs.core.modes import ObsMode
from manibench.envs.native.settings import EnvSettings

_PIXEL_BYTES = {"rgb": 3, "depth": 2, "segmentation": 2, "position": 18, "albedo": 12}
"""With the working memory of those that are worked out from others."""
_CPU_ENV = 14_000
_WARP_ENV, _WARP_CONSTRAINT_ROW, _WARP_CONTACT = 40_000, 250, 2_000
_PHYSX_WORKER, _PHYSX_SCENE = 450e6, 2e6


def of_mujoco(settings: EnvSettings) -> dict[str, float]:
    if settings.backend.name == "mujoco_cpu":
        arenas = min(settings.num_threads, settings.num_envs) * (settings.arena_mb << 20)
        simulator = settings.num_envs * _CPU_ENV + arenas
    else:
        each = _WARP_ENV + settings.njmax * _WARP_CONSTRAINT_ROW + settings.nconmax * _WARP_CONTACT
        simulator = settings.num_envs * each
    per_pixel = sum(_PIXEL_BYTES[kind] for kind in ObsMode.parse(settings.obs_mode).images)
    per_pixel += {"sensor_data": 24, "pointcloud": 48}.get(settings.obs_mode, 0)
    pixels = settings.num_envs * sum(camera.width * camera.height for camera in settings.sensors)
    return {f"simulating {settings.num_envs:,} envs": simulator, "two observations": 2 * per_pixel * pixels}


def of_physx_cpu(num_envs: int, workers: int) -> dict[str, float]:
    return {
        f"{num_envs:,} PhysX scenes": num_envs * _PHYSX_SCENE,
        "their worker processes": min(workers, num_envs) * _PHYSX_WORKER,
    }
