"""One task on `mujoco_warp` against `mujoco_cpu`, and our pictures against ManiSkill's."""

from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image

from manibench.cli.parity.episodes import Episodes, object_places, play_expert, replay
from manibench.cli.parity.reference import Reference
from manibench.envs import make
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.tensors import tree_map

_ENVS, _STEPS, _DRAWN_ENVS = 5, 20, [0, 1]
_LEAST_MOTION_MM, _MOST_DRIFT_MM, _MOST_WRONG_PIXELS = 20.0, 1.0, 0.002
KNOWN_DRIFT = dict.fromkeys(
    (f"TriFingerRotateCubeLevel{level}-v1" for level in (0, 1, 3)),
    "the two libraries find different numbers of contacts between the rounded fingertips and the cube",
)
"""The tasks that may drift by more than the limit, and why."""
KNOWN_STILL = {"TriFingerRotateCubeLevel2-v1": "the policy that stands in for an expert never reaches the cube"}
"""The tasks whose objects move too little for the check to mean much, and why."""
_SMALL_VIEWS = {"human_render_camera_configs": {"width": 256, "height": 256}}


def compare_with_cpu(env_id: str, device: str) -> dict[str, Any]:
    """The expert's actions on the CPU as it begins to move an object, replayed without feedback; then every camera."""
    arguments: dict[str, Any] = {"env_id": env_id, "num_envs": _ENVS, **_SMALL_VIEWS}
    with (
        make(**arguments, sim_backend="mujoco_cpu", num_threads=1) as cpu,
        make(**arguments, sim_backend="mujoco_warp", device=device) as warp,
    ):
        expected = _first_motion(cast(TaskEnv, cpu))
        got = replay(warp, expected.actions, expected.states[0])
        warp.check_faults()
        warp.set_state_dict(expected.states[-1])
        wrong_pixels = 0.0
        for camera in cpu.camera_names("all"):
            first, second = (env.render_envs(_DRAWN_ENVS, [camera]).cpu().int() for env in (cpu, warp))
            wrong_pixels = max(wrong_pixels, ((first - second).abs().amax(dim=3) > 2).float().mean().item())
    start, end, replayed = (
        1000 * object_places(state).cpu() for state in (expected.states[0], expected.states[-1], got.states[-1])
    )
    motion = (end - start).norm(dim=2).amax(dim=1).median().item()
    drift = (replayed - end).norm(dim=2).amax(dim=1).median().item()
    checks = [
        (wrong_pixels < _MOST_WRONG_PIXELS, None),
        (motion > _LEAST_MOTION_MM, KNOWN_STILL.get(env_id)),
        (drift < _MOST_DRIFT_MM, KNOWN_DRIFT.get(env_id)),
    ]
    causes = [known_cause for passed, known_cause in checks if not passed]
    return {
        "task": env_id,
        "objects_moved_mm": motion,
        "median_drift_mm": drift,
        "share_of_pixels_that_differ": wrong_pixels,
        "passed": not causes,
        "known_cause": causes[0] if len(causes) == 1 else None,
    }


def _first_motion(env: TaskEnv) -> Episodes:
    """In each env, `_STEPS` of the expert's, from just before an object has first moved by a centimetre."""
    whole = play_expert(env, env, seed=0)
    states = tree_map(lambda *each: torch.stack(each), *whole.states)
    moved = ((places := object_places(states)) - places[0]).norm(dim=3).amax(dim=2) > 0.01
    first, envs = (moved.byte().argmax(dim=0) - _STEPS // 2).clamp(min=0), torch.arange(env.num_envs)
    actions = torch.stack(whole.actions)
    chosen = [actions[(first + step).clamp(max=len(actions) - 1), envs] for step in range(_STEPS)]
    return replay(env, chosen, tree_map(lambda rows: rows[first, envs], states))


def compare_pictures(env_id: str, path: Path) -> dict[str, Any]:
    """Every camera in one state, ours above ManiSkill's, which draws on a GPU if there is one."""
    arguments: dict[str, Any] = {"env_id": env_id, "obs_mode": "rgb", "reconfiguration_freq": 0, **_SMALL_VIEWS}
    arguments["enable_shadow"] = False  # So that our view has no shadows and no sky, as ManiSkill's has none.
    with make(**arguments, render_mode="all", sim_backend="mujoco_cpu", num_threads=1) as env:
        ours = cast(TaskEnv, env)
        with Reference(ours, **arguments) as theirs:
            theirs.reset(seed=0, options={"reconfigure": ours.task.reconfigures()})
            ours.set_state_dict(theirs.get_state_dict())
            pictures = [each.render()[0].cpu() for each in (ours, theirs)]
    Image.fromarray(torch.cat(pictures).numpy()).save(path)
    difference = (pictures[0].float() - pictures[1]).abs().mean().item()
    return {"task": env_id, "file": path.name, "mean_difference_of_255": difference}
