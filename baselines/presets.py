"""Presets: the value of every flag that the user did not give."""

import dataclasses
from typing import Any

from manibench.baselines.checkpoints import read_checkpoint
from manibench.baselines.config import Config, check_range
from manibench.envs.errors import UsageError, check_choice

PRESET_VERSIONS = {"tuned": 1, "maniskill": 1}
"""Raised whenever a preset's values or networks change."""

_TUNED: dict[str, Any] = {
    "num_envs": 256,
    "total_timesteps": 260_000,
    "learning_rate": 1e-3,
    "gamma": 0.9,
    # A policy that never sees what follows success does not learn to stay there.
    "partial_reset": False,
    "stagger_episodes": True,
    "num_eval_envs": 256,
    "num_video_envs": 4,
}
_TUNED_RGB: dict[str, Any] = {"total_timesteps": 460_000, "image_size": 64, "privileged": True}
# Progress follows the number of iterations more than the number of samples, so rollouts are short.
_ROLLOUT_SAMPLES, _FEWEST_STEPS, _MINIBATCH_SAMPLES, _EVALUATIONS = 2048, 4, 512, 3


def configure(**flags: Any) -> Config:
    """A run's settings: the given flags, by their names in `Config`, then the checkpoint's, then the preset's."""
    names = [field.name for field in dataclasses.fields(Config)]
    for name, value in flags.items():
        check_range(check_choice("setting", name, names), value)
    if flags.get("checkpoint") is not None:
        flags = _with_checkpoint(flags | {"checkpoint": str(flags["checkpoint"])})
    visual = flags.get("obs_mode") == "rgb"
    if flags.get("preset") == "maniskill":
        return Config(**{"target_kl": 0.2 if visual else 0.1} | flags)
    values = _TUNED | (_TUNED_RGB if visual else {}) | flags
    # These follow the flags, so that a different number of envs or steps does not spoil the recipe.
    values.setdefault("num_steps", max(_FEWEST_STEPS, _ROLLOUT_SAMPLES // values["num_envs"]))
    batch_size = values["num_envs"] * values["num_steps"]
    values.setdefault("num_minibatches", max(1, batch_size // _MINIBATCH_SAMPLES))
    values.setdefault("eval_freq", max(1, -(-(values["total_timesteps"] // batch_size) // _EVALUATIONS)))
    return Config(**values)


def _with_checkpoint(flags: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights fit only its own task, inputs and network, so it supplies those, and flags must agree."""
    checkpoint = read_checkpoint(flags["checkpoint"])
    env_kwargs, spec = dict(checkpoint.env_kwargs), checkpoint.spec
    fixed = {name: env_kwargs.pop(name) for name in ("env_id", "obs_mode", "control_mode")} | {"preset": spec.preset}
    if spec.image_shape is not None:
        fixed |= {"include_state": spec.include_state, "privileged": spec.privileged_size > 0}
    for name, value in fixed.items():
        if flags.get(name, value) != value:
            advice = "Use the other PPO script." if name == "obs_mode" else f"Leave out --{name}."
            raise UsageError(f"{flags['checkpoint']} was trained with {name} {value!r}, not {flags[name]!r}. {advice}")
    env_kwargs.pop("reconfiguration_freq", None)
    return {"image_size": None} | fixed | flags | {"env_kwargs": env_kwargs | flags.get("env_kwargs", {})}
