"""Uses ManiSkill's own recorder, loader and replay tool: `python THIS_FILE FOLDER`."""

import json
import sys
from pathlib import Path

import gymnasium
import h5py
import mani_skill.envs  # noqa: F401
import torch
from mani_skill.trajectory import replay_trajectory
from mani_skill.trajectory.dataset import ManiSkillTrajectoryDataset
from mani_skill.utils.wrappers import RecordEpisode

from manibench.envs import Expert, make
from manibench.envs.tasks import TASKS

folder = Path(sys.argv[1])
cpu = {"sim_backend": "physx_cpu", "render_backend": "cpu"}

for env_id, control_mode in (("PickCube-v1", "pd_joint_pos"), ("PegInsertionSide-v1", "pd_ee_delta_pose")):
    theirs = gymnasium.make(env_id, control_mode=control_mode, **cpu)
    env = RecordEpisode(theirs, str(folder / "theirs"), trajectory_name=env_id, save_video=False)
    mirror = make(env_id, control_mode=control_mode)
    expert = Expert(mirror)
    for seed in (1, 2):
        env.reset(seed=seed)
        base, variables = theirs.unwrapped, TASKS[env_id].variables
        hidden = {"task": {name: getattr(getattr(base, name), "p", getattr(base, name)) for name in variables}}
        for step in range(200):
            fingers, held = (base.agent.finger1_link, base.agent.finger2_link), getattr(base, "cube", None) or base.peg
            forces = torch.cat([base.scene.get_pairwise_contact_forces(finger, held) for finger in fingers], dim=1)
            mirror.set_state_dict(
                base.get_state_dict() | (hidden if variables else {}) | {"contacts": {"forces": forces}}
            )
            mirror.elapsed_steps.fill_(step)
            if env.step(expert()[0].numpy())[4]["success"]:
                break
    env.close()

results = {}
for path in sorted((folder / "ours").glob("*.h5")):
    dataset = ManiSkillTrajectoryDataset(str(path))
    # The tool has no flag for the renderer, and its default needs an NVIDIA card.
    index = json.loads(path.with_suffix(".json").read_text())
    index["env_info"]["env_kwargs"]["render_backend"] = "cpu"
    path.with_suffix(".json").write_text(json.dumps(index))
    replay_trajectory.main(replay_trajectory.Args(str(path), use_first_env_state=True, save_traj=True))
    (replayed,) = path.parent.glob(f"{path.stem}.*.physx_cpu.h5")
    with h5py.File(replayed) as file:
        results[path.stem] = {"steps": len(dataset), "replayed": len(file)}
(folder / "results.json").write_text(json.dumps(results))
