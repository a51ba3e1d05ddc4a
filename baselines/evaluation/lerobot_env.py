"""Our batched env, as `lerobot-eval` drives it. The package `lerobot_env_manibench` registers it."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from manibench.baselines.evaluation.departures import task_departures
from manibench.baselines.evaluation.lerobot_data import TrainingData
from manibench.baselines.evaluation.protocol import episode_seeds, protocol_arguments
from manibench.baselines.evaluation.scores import caveats
from manibench.data.lerobot_columns import plan_record
from manibench.data.lerobot_record import STATE, check_same
from manibench.envs import UsageError, import_tasks, make
from manibench.envs.tasks.parity import failed_parity_checks
from manibench.envs.utils.errors import say_once
from manibench.envs.utils.tensors import merged, space_of
from manibench.wrappers.divergence import flag_divergence

_VIDEO_KEY, _VIDEO_SIZE = "observation.images.for_video", {"width": 256, "height": 256}


def sim_settings(
    data: TrainingData | None, changes: Mapping[str, Any], fps: int | None, import_module: str | None
) -> dict[str, Any]:
    """LeRobot's description of the env, which is checked against the data. With no data, it has colour images."""
    if import_module is not None:
        import_tasks(import_module)
    if data is None:
        if "env_id" not in changes:
            raise UsageError("Name a task with --env.task. `manibench list` shows them.")
        data = TrainingData(plan_record({"obs_mode": "rgb", **changes}))
    record = data.record
    if fps is not None:
        check_same({"control_freq": fps}, record.conditions)
    others = {name: value for name, value in changes.items() if name != "env_id"}
    arguments = protocol_arguments(record, changes.get("env_id"), others)
    with make(**arguments) as env:
        record.check_env(env)
        departures = task_departures(env.env_kwargs, env.task_time_limit)
    data.warn_if_task_changed()
    for caveat in caveats(departures, failed_parity_checks(arguments["env_id"], arguments["sim_backend"])):
        say_once(caveat)
    mode = record.conditions["control_mode"]
    return {
        "type": "manibench",
        "task": arguments["env_id"],
        "fps": record.conditions["control_freq"],
        "control_mode": "delta" if "delta" in mode else "eef_pose" if "_ee_" in mode else "position",
        "semantics": f"manibench-{mode}",
        "state_names": list(record.vectors[STATE]),
        "action_names": record.action_names,
        "robot_type": record.robot_type or "",
        "kwargs": {"data": data, "arguments": arguments, "import_module": import_module},
    }


class LeRobotVectorEnv(gymnasium.vector.VectorEnv):
    """All the episodes of a batch in one simulator, with NumPy arrays under LeRobot's keys.

    The seed i starts the protocol's episode i, which no demonstration has. An episode ends at its first success, so
    LeRobot's rate is our `success_once`.
    """

    def __init__(self, num_envs: int, data: TrainingData, arguments: dict[str, Any], import_module: str | None) -> None:
        if import_module is not None:  # This may be in LeRobot's worker process.
            import_tasks(import_module)
        self._data = data
        self._needs_video = not any(path.endswith("/rgb") for path in data.record.images.values())
        if self._needs_video:
            arguments = merged({"human_render_camera_configs": _VIDEO_SIZE}, arguments)
        env = make(**arguments, num_envs=num_envs)
        self._env: Any = env
        env.recovers = True
        self._diverged = torch.zeros(num_envs, dtype=torch.bool, device=env.device)
        self.num_envs, self._max_episode_steps = num_envs, env.max_episode_steps
        self.task_description = data.record.instruction
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED, "render_fps": env.control_freq}
        self.single_observation_space = space_of(self._inputs(env.get_obs()))
        self.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(data.record.action_names),), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`seed` has one number for each env, or None for each."""
        seeds = None if seed is None or None in seed else [episode_seeds(0, number, 1)[0] for number in seed]
        observation, _ = self._env.reset(seed=seeds, options=options)
        self._diverged.zero_()
        return _arrays(self._inputs(observation)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        env = self._env
        observation, reward, _, truncated, info = env.step(self._data.record.action_for_env(torch.as_tensor(actions)))
        self._diverged |= flag_divergence(env, observation, reward)
        env.check_faults()
        success = (info["success"] & ~self._diverged).cpu().numpy()
        reward, truncated = reward.masked_fill(self._diverged, 0), truncated | self._diverged
        inputs = _arrays(self._inputs(observation))
        return inputs, reward.cpu().numpy(), success, truncated.cpu().numpy(), {"is_success": success}

    def close_extras(self, **_: Any) -> None:
        self._env.close()

    def _inputs(self, observation: Any) -> dict[str, torch.Tensor]:
        """LeRobot films the first colour image, and fails if there is none."""
        inputs = self._data.inputs(observation)
        if self._needs_video:
            inputs[_VIDEO_KEY] = self._env.render_envs(cameras=self._env.camera_names("all")[:1])
        return inputs


def _arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {key: rows.cpu().numpy() for key, rows in tensors.items()}
