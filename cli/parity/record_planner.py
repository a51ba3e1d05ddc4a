"""Records ManiSkill's motion planner in ManiSkill: `python THIS_FILE FOLDER TASK COUNT FIRST_SEED`.

It runs under NumPy 1, so it imports nothing of ours. An episode is kept if it ends in success, and does so again when
ManiSkill replays its actions from its seed.
"""

import sys
from typing import Any

import gymnasium

_ATTEMPTS_FOR_EACH = 5


def main(folder: str, task: str, count: int, first_seed: int) -> None:
    from mani_skill.examples.motionplanning.panda.run import MP_SOLUTIONS
    from mani_skill.utils.wrappers.record import RecordEpisode

    modes: dict[str, Any] = {"obs_mode": "none", "control_mode": "pd_joint_pos", "reward_mode": "none"}
    env = gymnasium.make(task, **modes, sim_backend="physx_cpu", render_backend="cpu")
    actions: list[Any] = []

    def noted(action: Any) -> Any:
        actions.append(action)
        return action

    planned_in = gymnasium.wrappers.TransformAction(env, noted, None)
    recorder = RecordEpisode(env, folder, trajectory_name=task, save_video=False, save_on_reset=False)
    kept = 0
    for seed in range(first_seed, first_seed + _ATTEMPTS_FOR_EACH * count):
        actions.clear()
        try:
            last_step = MP_SOLUTIONS[task](planned_in, seed=seed)
        except RuntimeError:  # It found no path.
            continue
        if last_step == -1 or not last_step[-1]["success"]:
            continue
        recorder.reset(seed=seed)
        infos = [recorder.step(action)[-1] for action in actions]
        recorder.flush_trajectory(save=(repeats := bool(infos[-1]["success"])))
        kept += repeats
        if kept == count:
            break
    recorder.close()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
