"""The tasks that fail a check of `manibench parity`. Their scores say so. docs/parity.md has the figures."""

from manibench.envs.tasks.registry import ancestors

FAILED_CHECKS = {
    "PickCubeSO100-v1": "drift and finger touches",
    "PlaceSphere-v1": "the planner's episodes",
    "PushT-v1": "drift and the expert's success",
    **{f"TriFingerRotateCubeLevel{level}-v1": "joint error" for level in range(5)},
}


def failed_parity_checks(env_id: str, sim_backend: str) -> str | None:
    """Those of the task, or of one that it is a subclass of. ManiSkill's own backends fail none."""
    failing = (FAILED_CHECKS[name] for name in (env_id, *ancestors(env_id)) if name in FAILED_CHECKS)
    return next(failing, None) if sim_backend.startswith("mujoco") else None
