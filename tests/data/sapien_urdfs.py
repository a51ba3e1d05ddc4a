"""Writes what SAPIEN makes of each URDF in ManiSkill's package, as JSON, to the file that is named."""

import json
import sys
from pathlib import Path

import numpy as np
import sapien

from manibench.envs.utils.assets import installed_maniskill


def read(path, random):
    scene = sapien.Scene([sapien.physx.PhysxCpuSystem()])
    builder = scene.create_urdf_loader().load_file_as_articulation_builder(str(path))
    for link in builder.link_builders:
        link.visual_records, link.collision_records = [], []
    robot = builder.build(fix_root_link=True)
    limits = np.reshape(robot.qlimits, (-1, 2))
    samples = []
    for qpos in random.uniform(*np.clip(limits, -3, 3).T, (3, len(limits))):
        robot.set_qpos(qpos)
        poses = {link.name: [*link.entity_pose.p.tolist(), *link.entity_pose.q.tolist()] for link in robot.links}
        samples.append({"qpos": qpos.tolist(), "poses": poses})
    return {"joints": [joint.name for joint in robot.active_joints], "limits": limits.tolist(), "samples": samples}


found = {}
for path in sorted(installed_maniskill().rglob("*.urdf")):
    try:
        found[str(path)] = read(path, np.random.default_rng(0))
    except Exception as error:
        print(f"SAPIEN refuses {path}: {error}")
Path(sys.argv[1]).write_text(json.dumps(found))
