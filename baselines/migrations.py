"""Turns what earlier releases stored into today's form. Only the readers of checkpoints and config.json call it.

Every old value stands here as a literal, so that a class's default can change without changing a stored run.
"""

from collections.abc import Callable
from typing import Any

from manibench.envs.utils.tensors import leaves

Content = dict[str, Any]

UNRECORDED = "unrecorded"
"""Stands for the name of a user's network or loss, where an old file tells only that there was one."""

_PRESET_AGENTS = ("TunedStateAgent", "TunedRgbAgent", "EstimatingRgbAgent", "ManiSkillStateAgent", "ManiSkillRgbAgent")
"""The presets' networks before checkpoints recorded their method."""
_SPEC_WHERE_ABSENT = {
    "gripper_velocities": (),
    "variance_floor": 1e-4,
    "encoder": "patches",
    "depth_channels": 0,
    "faintest_contrast": 160,
    "keypoints_by_colour": False,
    "gated_actor": False,
    "pose_columns": (),
    "point_columns": (),
    "two_way_actions": (),
}
_DESCRIPTION_WHERE_ABSENT: Content = {
    "given_flags": [],
    "run_id": None,
    "demos": None,
    "code": None,
    "began_on_task_version": None,
    "ranks": 1,
    "method_is_inferred": False,
}
_FLAGS_WHERE_ABSENT = {
    "include_depth": False,
    "encoder": None,
    "relative_poses": False,
    "two_way_gripper": False,
    "randomize": False,
    "demos": None,
    "num_demos": None,
    "eval_untrained": True,
    "eval_at_train_success": None,
    "stop_at_success": None,
    "protocol_episodes": 256,
    "checkpoint_minutes": 5.0,
    "keep_checkpoints": 5,
    "resume": None,
    "method": None,
}
_PPO_FLAGS_WHERE_ABSENT = {
    "sized_for": None,
    "partial_reset_until": None,
    "clone_steps": 5000,
    "cloned_logstd": -2.3,
    "imitation_coef": 1.0,
    "demo_starts": 0.3,
    "optimizer": "adam",
    "action_coef": 0.0,
    "final_action_coef": None,
    "min_logstd": None,
    "bootstrap_failures": True,
    "lasting_success": False,
    "noise_correlation": 0.0,
}


def upgrade_checkpoint(content: Content) -> Content:
    """From any version to the present one. `format_version` stays, to say what was read."""
    for upgrade in _CHECKPOINT_UPGRADES[content["format_version"] - 1 :]:
        content = upgrade(content)
    return content | {"spec": _SPEC_WHERE_ABSENT | content["spec"]}


def _checkpoint_1_to_2(content: Content) -> Content:
    return content | {"training": None}


def _checkpoint_2_to_3(content: Content) -> Content:
    name = content["agent_class"]
    return content | {"method": {"agent": name, "network": None if name in _PRESET_AGENTS else UNRECORDED}}


def _checkpoint_3_to_4(content: Content) -> Content:
    env_kwargs = dict(content["env_kwargs"])
    if "control_mode" in env_kwargs:  # For several robots it was a dict of one mode for each.
        env_kwargs["control_mode"] = next(leaves(env_kwargs["control_mode"]))
    return content | {
        "env_kwargs": env_kwargs,
        "provenance": {"lighting_version": 1, "demos": None, "code": None} | content["provenance"],
        "wrapper_states": {},
        "training": content["training"] and _training_3_to_4(content["training"]),
    }


def _training_3_to_4(training: Content) -> Content:
    """What PPO and cloning saved by hand goes under the names that they now give to `Run.keep`."""
    optimizer = {"optimizer": training["optimizer"]}
    ranks: dict[int, Content]
    if "ranks" not in training:
        ranks = {0: {"generators": {"ours": training["generator"]}, "envs": {}, "kept": optimizer}}
    else:
        ranks = {
            rank: {
                "generators": own["generators"],
                "envs": {0: {"snapshot": own["env"]} | _picked(own, "observation")},
                "kept": optimizer | {"collector": _picked(own, "memory")},
            }
            for rank, own in training["ranks"].items()
        }
    return {"ranks": ranks, "demos": training.get("demos")}


_CHECKPOINT_UPGRADES = (_checkpoint_1_to_2, _checkpoint_2_to_3, _checkpoint_3_to_4)


def upgrade_description(description: Content, infer_record: Callable[[], Content]) -> Content:
    """config.json with all of today's keys. A flag that is newer than the run gets the value that it ran with.

    `infer_record` gives what the run's other files tell of its method, for a run from before it was recorded.
    """
    if "method_record" not in description:
        description = description | {"method_record": infer_record(), "method_is_inferred": True}
    flags = _FLAGS_WHERE_ABSENT | description["config"]
    if description["method_record"].get("algorithm", "ppo") == "ppo":
        flags = _PPO_FLAGS_WHERE_ABSENT | {"update_normalizers": flags["demos"] is None} | flags
    return _DESCRIPTION_WHERE_ABSENT | description | {"config": flags}


def _picked(content: Content, key: str) -> Content:
    return {key: content[key]} if key in content else {}
