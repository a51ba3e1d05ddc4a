"""Operates one ManiSkill env: a single scene on `physx_cpu`, or the whole batch on `physx_cuda`."""

import contextlib
import importlib
import inspect
import io
import os
import sys
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.envs.core.modes import IMAGE_KINDS
from manibench.envs.maniskill.hidden_state import follow_state, read_variable
from manibench.envs.maniskill.shaders import use_lit_shaders
from manibench.envs.utils.errors import UsageError, check_choice
from manibench.envs.utils.tensors import flatten, leaves, tree_map
from manibench.envs.utils.user_modules import import_user_module

VULKAN_FIX = (
    "ManiSkill needs a Vulkan device even for state observations. With an NVIDIA card, install the driver's Vulkan "
    "files. Without one, install lavapipe: `micromamba create -p DIR -c conda-forge mesa-lavapipe`, then "
    "`export VK_ICD_FILENAMES=DIR/share/vulkan/icd.d/lvp_icd.x86_64.json`. The MuJoCo backends need none of this."
)
LIBRARIES_FIX = "On Debian or Ubuntu: `apt-get install libvulkan1 libgl1 libglib2.0-0`."
_MESA_FOLDER = "/tmp/xdg-runtime-mesa-{uid}"


class Driver:
    """Methods take their per-env arguments as `rows`, a dict of tensors with a row for each of this env's scenes."""

    def __init__(self, env_id: str, modules: list[str], kwargs: dict[str, Any]) -> None:
        _make_mesas_folder()
        with _explained(env_id):
            registry = importlib.import_module("mani_skill.utils.registration").REGISTERED_ENVS
            importlib.import_module("mani_skill.envs")
        for module in modules:
            import_user_module(module)
        self._spec = registry[check_choice("env_id", env_id, registry)]
        accepted = [name for cls in self._spec.cls.__mro__ for name in inspect.signature(cls.__init__).parameters]
        for name in kwargs:
            check_choice("argument", name, sorted(set(accepted) - {"self", "args", "kwargs"}))
        if env_id == "SO100GraspCube-v1" and not kwargs.get("greenscreen_overlay_path"):
            # It takes images only as rgb+segmentation, which it needs for nothing but the green screen.
            self._spec.cls.SUPPORTED_OBS_MODES = [*self._spec.cls.SUPPORTED_OBS_MODES, "any_textures"]
        if kwargs["sim_backend"].startswith("physx_cuda"):
            _load_gpu_library()
        if kwargs["render_backend"] == "cpu":
            use_lit_shaders()
        with _explained(env_id):
            self._env = self._spec.make(**tree_map(lambda leaf: leaf, kwargs))  # ManiSkill edits the dicts it is given.
        self._last: dict[str, Any] | None = None

    def describe(self, rows: Any) -> dict[str, Any]:
        env = self._env
        if env.agent is None:
            raise UsageError(f"{self._spec.uid} has no robot to control.")
        return {
            "single_action_space": env.single_action_space,
            "obs_mode": env.obs_mode,
            "reward_mode": env.reward_mode,
            "control_mode": next(leaves(env.control_mode)),  # With several robots, it is a dict.
            "sim_freq": env.sim_freq,
            "control_freq": env.control_freq,
            "reconfiguration_freq": env.reconfiguration_freq,
            "max_episode_steps": self._spec.max_episode_steps,
            "sensors": list(env.scene.sensors),
            "render_cameras": list(env.scene.human_render_cameras),
            "body_names": {index: body.name for index, body in env.segmentation_id_map.items()},
        }

    def reset(self, rows: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """`rows` has `mask`, and may have `seeds` and `states`."""
        mask, reconfigured = rows["mask"], False
        if mask.any():
            options = options | ({} if mask.all() else {"env_idx": mask.nonzero()[:, 0]})
            seeds = rows["seeds"].tolist() if "seeds" in rows else None
            observation, info = self._env.reset(seed=seeds, options=options)
            reconfigured = bool(info["reconfigure"])
            # Only the task's own reset sets what a state leaves out. If it gave this very state, it is left alone,
            # as setting a state changes PhysX's last bits, and an episode would not repeat.
            if "states" in rows and not self._is_in(rows["states"]):
                start = {"env_states": tree_map(lambda leaf: leaf[mask], rows["states"])}
                self._env.reset(seed=seeds, options=options | {"reset_to_env_states": start})
                follow_state(self._spec.uid, self._env, starts_episode=True)
                info = self._env.get_info()
                observation = self._env.get_obs(info)
            self._last = {"observation": observation, "info": self._tensors(info)}
        return self.observe(None) | {"reconfigured": torch.full((len(mask),), reconfigured)}

    def step(self, rows: dict[str, Any]) -> dict[str, Any]:
        observation, reward, terminated, _, info = self._env.step(rows.get("action"))
        self._last = {"observation": observation, "info": self._tensors(info)}
        return self._last | {"reward": reward.float(), "terminated": terminated}

    def step_randomly(self, rows: Any, count: int) -> None:
        """ManiSkill at its own speed, for the benchmark."""
        for _ in range(count):
            self._env.step(self._env.action_space.sample())
        self._last = None

    def observe(self, rows: Any) -> dict[str, Any]:
        if self._last is None:
            info = self._env.get_info()
            self._last = {"observation": self._env.get_obs(info), "info": self._tensors(info)}
        return self._last

    def evaluate(self, rows: Any) -> dict[str, Any]:
        return self._tensors(self._env.evaluate())

    def get_reward(self, rows: dict[str, Any]) -> Tensor:
        info = self._env.get_info()
        return self._env.get_reward(self._env.get_obs(info, unflattened=True), rows.get("action"), info).float()

    def get_state_obs(self, rows: Any) -> Tensor:
        """Tasks look at the env's mode to decide whether to include their ground truth."""
        env, parse = self._env, sys.modules["mani_skill.envs.sapien_env"].parse_obs_mode_to_struct
        mode = env._obs_mode, env.obs_mode_struct
        env._obs_mode, env.obs_mode_struct = "state", parse("state")
        try:
            return flatten(env.get_obs(unflattened=True))
        finally:
            env._obs_mode, env.obs_mode_struct = mode

    def get_state_dict(self, rows: Any) -> dict[str, Any]:
        return self._env.get_state_dict()

    def get_hidden_state(self, rows: Any, variables: Mapping[str, int], pairs: Sequence[tuple[str, str]]) -> Any:
        """What our states hold and ManiSkill's do not: attributes of the task, and forces between pairs of bodies."""
        env, state = self._env, dict[str, Any]()
        for name, size in variables.items():
            state.setdefault("task", {})[name] = read_variable(env, name, size)
        links = {f"{name}/{link.name}": link for name, each in env.scene.articulations.items() for link in each.links}
        bodies = links | env.scene.state_dict_registry.actors
        if forces := [env.scene.get_pairwise_contact_forces(bodies[on], bodies[by]) for by, on in pairs]:
            state["contacts"] = {"forces": torch.cat(forces, dim=1).float()}
        return state

    def set_state_dict(self, rows: dict[str, Any]) -> None:
        if (mask := rows["mask"]).any():
            index = [] if mask.all() else [mask.nonzero()[:, 0]]
            self._env.set_state_dict(tree_map(lambda leaf: leaf[mask], rows["states"]), *index)
            follow_state(self._spec.uid, self._env, starts_episode=False)
            self._last = None

    def capture(self, rows: dict[str, Any], names: Collection[str]) -> dict[str, Any] | None:
        """The images of the scenes in `rows["mask"]`."""
        env, mask = self._env, rows["mask"]
        if not mask.any():
            return None
        images = {name: {"rgb": env.render_rgb_array(name)} for name in env.scene.human_render_cameras if name in names}
        if any(name in env.scene.sensors for name in names):
            for name, sensed in env._get_obs_sensor_data().items():
                images[name] = {kind: sensed[kind] for kind in IMAGE_KINDS if kind in sensed}
        return tree_map(lambda image: image[mask.to(image.device)], images)

    def close(self, rows: Any) -> None:
        self._env.close()

    def _is_in(self, states: dict[str, Any]) -> bool:
        close = tree_map(lambda now, given: torch.allclose(now, given, atol=1e-6), self._env.get_state_dict(), states)
        return all(leaves(close))

    def _tensors(self, info: dict[str, Any]) -> dict[str, Any]:
        """`info` with one row for each scene in every entry. Some tasks put plain numbers there."""

        def as_rows(value: Any) -> Tensor:
            tensor = torch.as_tensor(getattr(value, "raw_pose", value), device=self._env.device)
            batched = tensor.ndim > 0 and len(tensor) == self._env.num_envs
            return tensor if batched else tensor.expand(self._env.num_envs, *tensor.shape)

        kept = {key: value for key, value in info.items() if key != "reconfigure" and not isinstance(value, str | None)}
        return tree_map(as_rows, kept)


def _load_gpu_library() -> None:
    """The first time, SAPIEN downloads it. That takes minutes, so its message must reach the user."""
    try:
        importlib.import_module("sapien.physx").enable_gpu()
    except (OSError, RuntimeError, zipfile.BadZipFile) as error:
        raise UsageError(f"SAPIEN could not download or load PhysX's GPU library: {error}") from error


def _make_mesas_folder() -> None:
    """Without XDG_RUNTIME_DIR, lavapipe makes this folder itself, and crashes if another process gets there first."""
    if sys.platform == "linux" and not os.environ.get("XDG_RUNTIME_DIR"):
        with contextlib.suppress(OSError):
            Path(_MESA_FOLDER.format(uid=os.getuid())).mkdir(mode=0o700)


@contextlib.contextmanager
def _explained(env_id: str) -> Iterator[None]:
    """Turn ManiSkill's set-up failures into their cause and its fix."""
    stdin, sys.stdin = sys.stdin, io.StringIO()  # ManiSkill asks on the terminal whether to download missing assets.
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            yield
    except (EOFError, FileNotFoundError) as error:
        missing = (printed.getvalue().strip() if isinstance(error, EOFError) else str(error)).partition("\n")[0]
        raise UsageError(
            f"{env_id} needs assets that are not installed ({missing}). Download them with "
            "`python -m mani_skill.utils.download_asset ID`, where ID is the task's, the robot's or the scene's."
        ) from error
    except ImportError as error:
        advice = f" {LIBRARIES_FIX}" if ".so" in str(error) else ""
        raise UsageError(f"ManiSkill cannot import what {env_id} needs: {error}.{advice}") from error
    except (RuntimeError, AssertionError, KeyError, AttributeError) as error:
        vulkan = any(word in str(error).lower() for word in ("vk::", "vulkan", "physical device", "rendering device"))
        raise UsageError(
            f"ManiSkill could not build {env_id}: {error}. {VULKAN_FIX if vulkan else ''}".strip()
        ) from error
    finally:
        sys.stdin = stdin
