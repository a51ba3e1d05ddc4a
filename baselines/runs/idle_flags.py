"""Finds the flags that the user gave and that this run will not read."""

import torch

from manibench.baselines.runs.config import MachineSettings, RunConfig, TaskSettings, TrackingSettings
from manibench.baselines.settings import field_types

_VIDEO_FLAGS = ("render_mode", "num_video_envs")
_READ_BY_EVALUATE = {
    *field_types(TaskSettings), *field_types(MachineSettings), *_VIDEO_FLAGS, "capture_video", "evaluate", "checkpoint",
    "seed", "preset", "num_eval_envs", "num_eval_steps", "eval_partial_reset", "eval_reconfiguration_freq",
}  # fmt: skip


def idle_flag_warnings(config: RunConfig, device: torch.device) -> list[str]:
    """They are no errors, as ManiSkill's commands and sweeps give one set of flags to different runs."""
    given = [name for name in config.given_flags if getattr(config, name, None) is not None]
    cameras = config.env_kwargs.get("sensor_configs") or {}
    has_own_size = any(cameras.get(side, config.image_size) != config.image_size for side in ("width", "height"))
    rules = [
        (config.evaluate, set(given) - _READ_BY_EVALUATE, "with --evaluate"),
        (config.obs_mode == "state", {"image_size", "include_state"}, "on a policy that sees the state"),
        (has_own_size, {"image_size"}, "on a side that sensor_configs sets"),
        (not config.capture_video, {*_VIDEO_FLAGS, "save_train_video_freq"}, "with --no_capture_video"),
        (not config.track, field_types(TrackingSettings).keys() - {"track"}, "without --track"),
        (not config.save_model, {"checkpoint_minutes", "keep_checkpoints"}, "with --no_save_model"),
        (
            not getattr(config, "partial_reset", True),
            {"partial_reset_until", "lasting_success"},
            "with --no_partial_reset",
        ),
        (device.type != "cuda", {"tf32", "torch_deterministic"}, "with the networks on a CPU"),
    ]
    reasons = {name: why for applies, names, why in reversed(rules) if applies for name in given if name in names}
    warnings = [f"Warning: --{name} has no effect {why}." for name, why in sorted(reasons.items())]
    if config.obs_mode == "rgb" and config.image_size is not None and _has_unsized_intrinsic(cameras):
        warnings.append(
            "Warning: sensor_configs gives an intrinsic matrix and no size, so it is read in the pixels of "
            f"--image_size {config.image_size}. If it was calibrated at another size, give that width and height too."
        )
    return warnings


def _has_unsized_intrinsic(cameras: dict) -> bool:
    settings = [cameras, *(cameras | own for own in cameras.values() if isinstance(own, dict))]
    return any(each.get("intrinsic") is not None and "width" not in each for each in settings)
