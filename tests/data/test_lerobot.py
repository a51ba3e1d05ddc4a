"""`manibench export --format lerobot`. LeRobot needs Python 3.12, so most machines test only what is handed to it."""

import importlib.util

import h5py
import numpy as np
import pytest

from manibench import cli
from manibench.data.lerobot_export import columns
from manibench.data.trajectories.reader import TrajectoryFile

HAS_LEROBOT = importlib.util.find_spec("lerobot") is not None


def record(folder, obs_mode, *flags):
    path = folder / f"{obs_mode}.h5"
    cli.main(["demos", "PickCube-v1", "--count=2", f"--obs_mode={obs_mode}", f"--output={path}", *flags])
    return path


def test_flat_and_nested_observations_give_the_same_columns(tmp_path, make_env):
    layout, tables = make_env("PickCube-v1", obs_mode="state_dict").get_obs(), []
    for obs_mode in ("state", "state_dict"):
        with TrajectoryFile(record(tmp_path, obs_mode)) as file:
            tables.append(columns(file, 1, layout))
            robot = file.read(1, "env_states")["articulations"]["panda"]
    np.testing.assert_equal(*tables)
    np.testing.assert_array_equal(tables[0]["observation.state"], robot[:-1, 13:])
    assert tables[0]["observation.environment_state"].shape == (len(robot) - 1, 24)
    assert tables[0]["next.success"][:, 0].tolist() == [False] * (len(robot) - 2) + [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("obs_mode", "message"),
    [
        ("none", "has no observations"),
        ("rgb+depth", "has depth images"),
        pytest.param("state", "Python 3.12", marks=pytest.mark.skipif(HAS_LEROBOT, reason="LeRobot is installed")),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(tmp_path, capsys, obs_mode, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", str(record(tmp_path, obs_mode)), "--format=lerobot"])
    assert message in capsys.readouterr().err
    assert {path.suffix for path in tmp_path.iterdir()} == {".h5", ".json"}


@pytest.mark.slow
@pytest.mark.skipif(not HAS_LEROBOT, reason="needs the lerobot extra")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("obs_mode", ["state", "rgb"])
def test_lerobot_loads_what_was_recorded(tmp_path, monkeypatch, obs_mode):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    path = record(tmp_path, obs_mode, "--env_kwargs", "sim_config.control_freq=25")
    cli.main(["export", str(path), "--format=lerobot"])
    dataset = LeRobotDataset("manibench/PickCube-v1", root=path.with_suffix(".lerobot"), video_backend="pyav")
    assert (dataset.fps, dataset.meta.robot_type, dataset.num_episodes) == (25, "panda", 2)
    with h5py.File(path) as file:
        first, second = file["traj_0"], file["traj_1"]
        assert len(dataset) == len(first["actions"]) + len(second["actions"])
        item = dataset[len(first["actions"]) + 10]
        assert item["task"] == "Pick up a 4 cm cube and hold it at a goal."
        np.testing.assert_array_equal(item["action"], second["actions"][10])
        np.testing.assert_array_equal(item["observation.state"], second["env_states/articulations/panda"][10, 13:])
        if obs_mode == "rgb":
            decoded = 255 * item["observation.images.base_camera"].permute(1, 2, 0).numpy()
            errors = np.abs(second["obs/sensor_data/base_camera/rgb"][:] - decoded).mean(axis=(1, 2, 3))
            assert errors.argmin() == 10
            assert errors[10] < 6
