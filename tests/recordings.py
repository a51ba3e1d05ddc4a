"""What the tests of trajectories share."""

import json

import h5py
import torch

from manibench import cli
from manibench.wrappers import RecordEpisode


def load(path):
    """With plain h5py: the episodes, and the .json."""

    def arrays(node):
        return {key: arrays(node[key]) for key in node} if isinstance(node, h5py.Group) else torch.from_numpy(node[:])

    index = json.loads(path.with_suffix(".json").read_text())
    with h5py.File(path) as file:
        return [arrays(file[f"traj_{episode['episode_id']}"]) for episode in index["episodes"]], index


def episodes_of(path):
    return dict(enumerate(load(path)[0]))


def recorder(env, folder, **options):
    return RecordEpisode(env, folder, **{"trajectory_name": "t", "save_video": False} | options)


def command(capsys, *arguments):
    cli.main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def refusal(capsys, *arguments):
    """The error of a command that must fail."""
    try:
        command(capsys, *arguments)
    except SystemExit:
        return capsys.readouterr().err
    raise AssertionError(f"{arguments} succeeded.")


def demos(capsys, path, env_id="PickCube-v1", count=4, *flags):
    command(capsys, "demos", env_id, f"--count={count}", f"--output={path}", *flags)
    return path
