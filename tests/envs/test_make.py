import pytest
import torch

from helpers import assert_identical, run_python
from manibench.envs import UsageError, make
from manibench.envs.utils import machine


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_id": "Pushcube-v0"}, "Did you mean 'PushCube-v1'"),
        ({"obs_mode": "rbg"}, "obs_mode 'rbg'. Did you mean 'rgb'"),
        ({"obs_mode": "rgb+normal"}, "obs_mode 'normal'"),
        ({"reward_mode": "spars"}, "Did you mean 'sparse'"),
        ({"control_mode": "pd_joint_delta"}, "Did you mean 'pd_joint_delta_pos'"),
        ({"render_mode": "sensor"}, "Did you mean 'sensors'"),
        ({"sim_backend": "mujoco"}, "sim_backend 'mujoco'. Did you mean"),
        ({"robot_uids": "fetch", "sim_backend": "mujoco_cpu"}, "robot_uids 'fetch'"),
        ({"robot_uids": ["panda", "panda"]}, "robot_uids"),
        ({"randomization": {"mas": 0.1}}, "Did you mean 'mass'"),
        ({"randomization": {"mass": 1.5}}, "randomization mass must be"),
        ({"obs_mode": "rgb+pointcloud"}, "obs_mode 'pointcloud'"),
        ({"robot_init_qpos_nois": 0.1}, "Did you mean 'robot_init_qpos_noise'"),
        ({"robot_init_qpos_noise": -1}, "robot_init_qpos_noise must be"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"num_envs": 2.5}, "num_envs must be"),
        ({"num_threads": -1}, "num_threads must be"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
        ({"enable_shadow": "yes"}, "enable_shadow must be True or False"),
        ({"parallel_in_single_scene": True}, "parallel_in_single_scene"),
        ({"device": "cuda"}, "cuda"),
        ({"sensor_configs": {"base_camer": {"width": 8}}}, "Did you mean 'base_camera'"),
        ({"sensor_configs": {"base_camera": 8}}, "must be a dict"),
        ({"sensor_configs": {"width": 0}}, "width must be"),
        ({"sensor_configs": {"fov": 90}}, "fov .radians. must be"),
        ({"sensor_configs": {"pose": [0, 0, 1]}}, "pose must be"),
        ({"sim_config": {"control_freq": 30}}, "multiple of control_freq"),
        ({"sim_config": {"scene_config": {"gravity": [0, 0, -1]}}}, "gravity must stay"),
        ({"num_envs": 10**6, "obs_mode": "rgb", "sensor_configs": {"width": 4096}}, "GB.*num_envs"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        make(**{"env_id": "PushCube-v1"} | arguments)


def test_arguments_that_mean_nothing_here_are_accepted(make_env):
    sim_config = {"gpu_memory_config": {"max_rigid_patch_count": 1}, "scene_config": {"solver_position_iterations": 15}}
    env = make_env(render_backend="gpu", shader_dir="rt", parallel_in_single_scene=False, sim_config=sim_config)
    assert_identical(env.step(None)[0], make_env().step(None)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda env: env.reset(seed=[1, 2]), "2 seeds for 3 envs"),
        (lambda env: env.reset(seed=-1), "seed must be"),
        (lambda env: env.reset(seed=0.5), "seed must be"),
        (lambda env: env.reset(options={"env_idx": [3]}), "from 0 to 2"),
        (lambda env: env.reset(options={"env_idx": [0.5]}), "from 0 to 2"),
        (lambda env: env.reset(options={"env_ids": [0]}), "Did you mean 'env_idx'"),
        (lambda env: env.render(), "no render_mode"),
        (lambda env: env.set_state(torch.zeros(3, 5)), "70 columns"),
        (lambda env: env.set_state_dict({"actors": {"cub": torch.ones(3, 13)}}), "Did you mean 'cube'"),
        (lambda env: env.set_state_dict({"actors": {"cube": torch.ones(2, 13)}}), r"shape \[3, 13\]"),
        (lambda env: env.set_state_dict({"actors": {"cube": torch.full((3, 13), torch.nan)}}), "NaN"),
        (lambda env: env.set_state_dict({"actors": {"table-workspace": torch.ones(3, 13)}}), "fixed"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(make_env, call, message):
    env, twin = make_env(num_envs=3), make_env(num_envs=3)
    with pytest.raises(UsageError, match=message):
        call(env)
    assert_identical(env.get_state(), twin.get_state())
    assert_identical(env.reset()[0], twin.reset()[0])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_threads_follow_affinity_and_container_quotas(tmp_path, monkeypatch, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores() == cores


def test_importing_and_running_is_silent_and_leaves_torch_alone(tmp_path):
    program = """
import contextlib, io, random, numpy, torch
def settings():
    generators = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    flags = torch.is_grad_enabled(), torch.backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return torch.get_default_device(), torch.get_default_dtype(), torch.get_num_threads(), flags, generators
before = settings()
from manibench.baselines import configure, load_policy, train
from manibench.envs import UsageError, make
with contextlib.suppress(UsageError):
    make("PushCube-v1", sensor_configs={"width": -1})
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as progress:
    sizes = dict(num_envs=2, num_steps=2, total_timesteps=4, num_eval_envs=1, num_threads=1)
    result = train(configure(obs_mode="rgb", **sizes))
assert "warn" not in progress.getvalue().lower(), progress.getvalue()
policy = load_policy(result.folder / "final_ckpt.pt")
env = make(**policy.env_kwargs, num_envs=4)
env.step(policy(env.reset()[0]))
assert settings() == before
"""
    process = run_python("-c", program, cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
