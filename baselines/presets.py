"""PPO's presets: the value of every flag that the user did not give. With a change, raise `Config.preset_versions`."""

import math
from collections.abc import Collection
from typing import Any

import torch

from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.conversion import with_critic
from manibench.envs.tasks.registry import TASKS, ancestors

_MANISKILL: dict[bool, dict[str, Any]] = {False: {"target_kl": 0.1}, True: {}}
"""For state and for RGB. Its other values are the defaults of `Config`."""

_MUON: dict[str, Any] = {"optimizer": "muon", "anneal_lr": True}
_TUNED: dict[str, Any] = {
    "num_envs": 256,
    "total_timesteps": 1_500_000,
    **_MUON,
    "learning_rate": 1.3e-3,
    "gamma": 0.9,
    "ent_coef": 0.005,
    "action_coef": 0.01,
    "stagger_episodes": True,
    "bootstrap_failures": False,
    "num_eval_envs": 256,
    "eval_at_train_success": 0.72,
    "num_video_envs": 2,
    "tf32": True,
    # The networks are too small to gain from a second thread, and torch's idle threads spin on the physics' cores.
    "torch_threads": 1,
}
_TUNED_RGB: dict[str, Any] = {"image_size": 64, "encoder": "keypoints"}
_PRIVILEGED: dict[str, Any] = {"encoder": None, "optimizer": "adam", "learning_rate": 1e-3, "anneal_lr": False}
_PUSHING: dict[str, Any] = {
    "learning_rate": 2.6e-3,
    "update_epochs": 3,
    "gamma": 0.85,
    "gae_lambda": 0.8,
    "ent_coef": 0.003,
    "action_coef": 0.02,
    "evaluations": 4,
    "eval_untrained": False,  # It would be a fifth of the wait for a policy that works.
}
# Left alone, some seeds grasp the object and go on pressing it against the table.
_GRASPING: dict[str, Any] = {"partial_reset": False, "action_coef": 0.003, "final_action_coef": 0.05}
_GRASPING_FROM_PIXELS: dict[str, Any] = {
    **_GRASPING,
    "control_mode": "pd_ee_delta_pos",
    "image_size": 128,
    "gamma": 0.8,
    "ent_coef": 0.02,
    "min_logstd": -1.6,  # Without noise to allow for, the policy hurries its grasp, and misses up to one cube in five.
    "action_coef": 0.025,
    "learning_rate": 2e-3,
    "rollout_samples": 1024,
    "eval_untrained": False,
    "eval_at_train_success": 0.15,  # Success needs an arm at rest, which sampled actions seldom give.
    "evaluations": 2,
}
# Their rewards pay nearly as much for stopping just short of success, so a policy needs a reason to risk the last move.
_HARD: dict[str, Any] = {
    "control_mode": "pd_ee_delta_pos",
    "lasting_success": True,
    "two_way_gripper": True,
    "relative_poses": True,
    "learning_rate": 1.6e-3,
    "ent_coef": 0.01,
    "action_coef": 0.005,
}
_LONG: dict[str, Any] = {"total_timesteps": 9_000_000, "rollout_samples": 4096, "ent_coef": 0.005}
_HANDS: dict[str, Any] = {
    "partial_reset": False,
    "gamma": 0.95,
    "ent_coef": 0.002,
    "action_coef": 0.0,
    "evaluations": 4,
}
_VALVES: dict[str, Any] = _HANDS | {"gamma": 0.97, "rollout_samples": 4096, "eval_at_train_success": None}
_TUNED_TASKS: dict[tuple[str, str], dict[str, Any]] = {
    ("PushCube-v1", "state"): {
        **_PUSHING,
        "total_timesteps": 500_000,
        "rollout_samples": 1024,
        "partial_reset_until": 70_000,  # Whole episodes from the start take far longer to find the push.
    },
    ("PushCube-v1", "rgb"): {
        **_PUSHING,
        "total_timesteps": 370_000,
        "final_action_coef": 0.03,
        "partial_reset_until": 120_000,
        "eval_at_train_success": 0.87,
        "evaluations": 2,
    },
    # Most seeds need half of these steps, but a slow one must find the lift before the learning rate has run out.
    ("PickCube-v1", "state"): {
        **_GRASPING,
        "total_timesteps": 1_000_000,
        "learning_rate": 2e-3,
        "gamma": 0.8,
        "ent_coef": 0.003,
        "action_coef": 0.025,
        "rollout_samples": 1024,
        "eval_at_train_success": 0.2,  # Success needs an arm at rest, which sampled actions seldom give.
        "evaluations": 2,
        "eval_untrained": False,
    },
    ("PickCube-v1", "rgb"): _GRASPING_FROM_PIXELS | {"total_timesteps": 1_000_000},
    ("PickCube-v1", "privileged"): _GRASPING | _MUON | {"total_timesteps": 2_000_000, "num_envs": 512},
    ("PullCube-v1", "state"): {"total_timesteps": 500_000, "partial_reset": False},
    ("PullCube-v1", "rgb"): {
        "total_timesteps": 600_000,
        "num_envs": 1024,
        "partial_reset": False,
        "learning_rate": 2e-3,
        "ent_coef": 0.003,
    },
    ("LiftPegUpright-v1", "state"): {"total_timesteps": 900_000, "partial_reset": False},
    ("LiftPegUpright-v1", "rgb"): {
        "total_timesteps": 1_000_000,
        "partial_reset": False,
        "learning_rate": 1.6e-3,
        "eval_at_train_success": 0.65,
        "evaluations": 2,
    },
    # In joint control some seeds hold the peg above the cube for ever, which the reward takes for touching it.
    ("PokeCube-v1", "state"): {
        **_HARD,
        "total_timesteps": 1_000_000,
        "control_mode": "pd_ee_delta_pose",
        "ent_coef": 0.005,
    },
    ("PokeCube-v1", "rgb"): {
        **_GRASPING,
        "total_timesteps": 4_000_000,
        "learning_rate": 1.6e-3,
        "gamma": 0.85,
        "eval_at_train_success": 0.6,
        "evaluations": 4,
    },
    ("PlaceSphere-v1", "state"): _GRASPING,
    ("PlaceSphere-v1", "rgb"): {
        **_GRASPING,
        "total_timesteps": 2_500_000,  # Letting go of the ball is found late, and only while the learning rate is high.
        "learning_rate": 1.6e-3,
        "gamma": 0.85,
        "eval_at_train_success": 0.6,
        "evaluations": 2,
    },
    ("StackCube-v1", "state"): _HARD | {"total_timesteps": 3_000_000, "gamma": 0.85},
    # The reward is highest with the tool held beside the cube, and from there the hook is a long way from pulling it.
    ("PullCubeTool-v1", "state"): {
        **_HARD,
        "total_timesteps": 2_500_000,
        "gamma": 0.96,
        "ent_coef": 0.02,
        "noise_correlation": 0.6,
    },
    # Small actions find the grasp, but this slow arm needs large ones to reach a far cube in time.
    ("PickCubeSO100-v1", "state"): {
        "total_timesteps": 3_000_000,
        "partial_reset": False,
        "gamma": 0.93,
        "action_coef": 0.08,
        "final_action_coef": 0.0,
    },
    # With a lasting success, the policy hurries the ball by a stroke that works only in MuJoCo.
    ("RollBall-v1", "state"): {
        "relative_poses": True,
        "total_timesteps": 2_500_000,
        "rollout_samples": 4096,
        "gamma": 0.97,
        "gae_lambda": 0.95,
        "ent_coef": 0.0,
    },
    ("PushT-v1", "state"): _HARD | _LONG | {"gamma": 0.96, "learning_rate": 7e-4, "two_way_gripper": False},
    ("TwoRobotPickCube-v1", "state"): _HARD | _LONG | {"gamma": 0.85, "learning_rate": 7e-4},
    ("TwoRobotStackCube-v1", "state"): _HARD | _LONG | {"gamma": 0.85, "learning_rate": 1e-3, "noise_correlation": 0.6},
    ("PegInsertionSide-v1", "state"): _HARD | _LONG | {"control_mode": "pd_ee_delta_pose", "learning_rate": 1e-3},
    # Each level is a subclass of an earlier one, and so has its values unless it is listed.
    ("RotateValveLevel0-v1", "state"): _VALVES | {"total_timesteps": 1_200_000},
    ("RotateValveLevel1-v1", "state"): _VALVES | {"total_timesteps": 2_000_000},
    ("TriFingerRotateCubeLevel0-v1", "state"): _HANDS | {"total_timesteps": 3_000_000},
    ("SO100GraspCube-v1", "state"): {"partial_reset": False, "control_mode": "pd_joint_target_delta_pos"},
}
_TUNED_RANDOMISED: dict[tuple[str, str], dict[str, Any]] = {
    # A camera that shifts leaves the cube's place uncertain. Then episodes that go on past success cost success_once.
    ("PushCube-v1", "rgb"): {
        "total_timesteps": 500_000,
        "partial_reset_until": None,
        "learning_rate": 2e-3,
        "update_epochs": 4,
        "gae_lambda": 0.9,
        "action_coef": 0.01,
        "final_action_coef": None,
        "evaluations": 4,
    },
}
_FROM_DEMOS: dict[str, Any] = {
    **_MUON,
    "total_timesteps": 200_000,
    "learning_rate": 1e-4,  # At three times this, the noise in its steps undoes the cloning.
    "rollout_samples": 4096,
    "gamma": 0.95,
    "ent_coef": 0.0,
    "action_coef": 0.0,
    "partial_reset": False,
    "update_normalizers": False,
    "eval_at_train_success": None,  # The cloned policy would set it off at once.
    "evaluations": 2,
}
"""It takes the place of the task's own values, which are for finding a solution from scratch."""
_PRECISE_TASKS: dict[str, Any] = {"relative_poses": True, "clone_steps": 12_000, "learning_rate": 3e-5}
_FROM_DEMOS_TASKS: dict[str, dict[str, Any]] = {
    "PlaceSphere-v1": {"learning_rate": 3e-5},
    "PlugCharger-v1": _PRECISE_TASKS | {"cloned_logstd": -3.5, "learning_rate": 1e-5},  # It has 0.5 mm to spare.
    "PullCubeTool-v1": _PRECISE_TASKS,
    "PushT-v1": _PRECISE_TASKS | {"clone_steps": 30_000},
    "StackCube-v1": {"clone_steps": 8000},
    "StackPyramid-v1": _PRECISE_TASKS,
}
_FINE_TUNING: dict[str, Any] = {
    "noise_correlation": 0.0,
    "update_normalizers": False,
    "eval_untrained": True,
    "eval_at_train_success": None,
}
_FINE_TUNING_RATE, _FINE_TUNING_RATE_OF_A_CLONE = 2.5e-3, 3e-4
"""Times the policy's standard deviation: the less it explores, the less a step may change its actions."""
# Each PhysX scene on a CPU takes a fifth of a second to build.
_TUNED_PHYSX_CPU: dict[str, Any] = {"num_envs": 32, "num_eval_envs": 64, "eval_reconfiguration_freq": 0}
_GPU_BACKENDS = ("mujoco_warp", "physx_cuda")
_TUNED_GPU: dict[str, Any] = {"num_envs": 2048}
# Progress follows the number of iterations more than the number of samples, so rollouts are short.
_ROLLOUT_SAMPLES, _FEWEST_STEPS, _EVALUATIONS = 2048, 4, 8
_MINIBATCH_SAMPLES = 512
_MOST_MINIBATCHES_ON_A_GPU = 8
"""It takes about as long for thousands of samples as for hundreds, so there more envs mean larger minibatches."""
_ITERATIONS_ON_A_GPU = 0.5
"""As a share of the CPU's: larger iterations teach more, but far from in proportion."""
_ABSOLUTE_MODES = ("pd_joint_pos", "pd_joint_pos_vel", "pd_ee_pose")
"""Those in which an action of zero does not mean keeping still."""


def task_with_preset(env_id: str) -> str:
    """The task whose tuned values apply: this one, or else the nearest that it is a subclass of and that has some."""
    return next((name for name in (env_id, *ancestors(env_id)) if (name, "state") in _TUNED_TASKS), env_id)


def ppo_preset(flags: dict[str, Any], sim_backend: str, device: torch.device) -> dict[str, Any]:
    """The given flags, with the preset's values for the others. It is the `with_preset` of PPO's `Config`."""
    env_id, obs_mode = flags["env_id"], flags.get("obs_mode", "state")
    visual = obs_mode == "rgb"
    on_this_machine: dict[str, Any] = {"cudagraphs": device.type == "cuda"}
    if flags.get("preset") == "maniskill":
        return _MANISKILL[visual] | {"update_normalizers": flags.get("demos") is None} | on_this_machine | flags
    if flags.get("demos") is not None and env_id in TASKS and not TASKS[env_id].has_dense_reward():
        flags = flags | {"env_kwargs": {"reward_mode": "sparse"} | flags["env_kwargs"]}
    for_gpu = (flags.get("sized_for") or (device.type if sim_backend in _GPU_BACKENDS else "cpu")) == "cuda"
    for_backend = _TUNED_GPU if for_gpu else _TUNED_PHYSX_CPU if sim_backend == "physx_cpu" else {}
    for_pixels = _TUNED_RGB if visual else {}
    for_privileged = _PRIVILEGED if flags.get("privileged") else {}
    values = _TUNED | for_pixels | for_privileged | _for_task(flags) | for_backend | on_this_machine | flags
    if visual and "relative_poses" not in flags:
        values["relative_poses"] = False
    if values.get("privileged") or values.get("encoder") == "nature":  # Only these gain from several threads.
        values["torch_threads"] = flags.get("torch_threads")
    if "partial_reset" in flags and "partial_reset_until" not in flags:
        values["partial_reset_until"] = None
    if values.get("control_mode") in _ABSOLUTE_MODES:
        values |= {"action_coef": flags.get("action_coef", 0.0), "min_logstd": flags.get("min_logstd")}
    if (values.get("control_mode") in _ABSOLUTE_MODES or "action_coef" in flags) and "final_action_coef" not in flags:
        values["final_action_coef"] = None
    if sim_backend == "physx_cuda" and values.get("reconfiguration_freq") and "stagger_episodes" not in flags:
        values["stagger_episodes"] = False  # It rebuilds all its scenes together or not at all.
    return _with_sizes(values, flags.keys(), for_gpu)


def _for_task(flags: dict[str, Any]) -> dict[str, Any]:
    """The task's row: for learning from scratch, from demonstrations, or from a checkpoint."""
    env_id, obs_mode = flags["env_id"], flags.get("obs_mode", "state")
    task = task_with_preset(env_id)
    kinds = ("privileged", "rgb", "state") if flags.get("privileged") else (obs_mode, "state")
    from_scratch = next((_TUNED_TASKS[task, kind] for kind in kinds if (task, kind) in _TUNED_TASKS), {})
    if flags.get("randomize") or flags.get("env_kwargs", {}).get("randomization"):
        from_scratch = from_scratch | _TUNED_RANDOMISED.get((task, obs_mode), {})
    rows = (_FROM_DEMOS_TASKS[name] for name in (env_id, *ancestors(env_id)) if name in _FROM_DEMOS_TASKS)
    from_demos = _FROM_DEMOS | next(rows, {})
    if flags.get("demos") is not None:
        return from_demos
    if flags.get("checkpoint") is None or flags.get("evaluate") or flags.get("resume") not in (None, "auto"):
        return from_scratch
    # The critic's values are right only for the discount, the episodes and the losses with which its training ended.
    checkpoint = with_critic(read_checkpoint(flags["checkpoint"]))
    is_clone = bool(checkpoint.provenance.get("demos"))
    ended_with = dict(from_demos if is_clone else from_scratch)
    if (final := ended_with.pop("final_action_coef", None)) is not None:
        ended_with["action_coef"] = final
    if ended_with.pop("partial_reset_until", None) is not None:
        ended_with["partial_reset"] = False
    logstds = checkpoint.weights["actor_logstd"][0]
    deviation = logstds[[i not in checkpoint.spec.two_way_actions for i in range(len(logstds))]].mean().exp().item()
    rate = deviation * (_FINE_TUNING_RATE_OF_A_CLONE if is_clone else _FINE_TUNING_RATE)
    return ended_with | _FINE_TUNING | {"learning_rate": float(f"{rate:.2g}")}


def _with_sizes(values: dict[str, Any], given: Collection[str], for_gpu: bool) -> dict[str, Any]:
    """These follow the flags, so that a different number of envs or steps does not spoil the recipe."""
    values = dict(values)
    rollout_samples = values.pop("rollout_samples", _ROLLOUT_SAMPLES)
    evaluations = values.pop("evaluations", _EVALUATIONS)
    values.setdefault("num_steps", max(_FEWEST_STEPS, rollout_samples // values["num_envs"]))
    batch_size = values["num_envs"] * values["num_steps"]
    minibatches = max(1, batch_size // _MINIBATCH_SAMPLES)
    if for_gpu:
        minibatches = min(minibatches, _MOST_MINIBATCHES_ON_A_GPU)
        stretch = max(1.0, _ITERATIONS_ON_A_GPU * batch_size / rollout_samples)
        for name in ("total_timesteps", "partial_reset_until"):
            if name not in given and values.get(name) is not None:
                values[name] = round(stretch * values[name])
    values.setdefault("num_minibatches", minibatches)
    values.setdefault("eval_freq", max(1, math.ceil(values["total_timesteps"] // batch_size / evaluations)))
    return values
