"""MuJoCo Warp and the GPU's rasterizer against the CPU's: on Warp's CPU device, and with `-m cuda` on a GPU."""

import json

import pytest
import torch
import warp as wp

from helpers import (
    EVERY_TASK_SLOWLY,
    PICK_CUBE,
    WARP_DEVICES,
    decode,
    edit_state,
    random_actions,
    read_metrics,
    run_ppo,
)
from manibench import cli
from manibench.baselines import load_policy
from manibench.cli.bench.launches import count_step
from manibench.cli.check_gpu.comparisons import KNOWN_DRIFT, KNOWN_STILL, compare_with_cpu
from manibench.cli.parity.episodes import play
from manibench.envs import Expert, SimulationError, self_test
from manibench.envs.backends import parse_device
from manibench.envs.core import seeding_kernels
from manibench.envs.core.backend import Backend
from manibench.envs.physics import warp_kernels
from manibench.envs.physics.model import build_spec
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.physics.mujoco_warp import MujocoWarp
from manibench.envs.rendering.cpu import cpu_kernels
from manibench.envs.rendering.gpu import gpu_kernels, rasterizer
from manibench.envs.rendering.kernels import shadow_kernels
from manibench.envs.scene.description import Actor, Box, Pose, Scene
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.tabletop.base import table_and_floor
from manibench.envs.utils.warp_runtime import start_warp
from manibench.envs.world import kinematics_kernels
from manibench.wrappers import ManiSkillVectorEnv

pytestmark = pytest.mark.slow
CLOSE_UP_TASK = next(name for name, task in TASKS.items() if any(camera.close_up for camera in task().cameras()))
LOOSELY = {"rtol": 1e-3, "atol": 1e-3, "check_dtype": False, "check_device": False}
on_each_device = pytest.mark.parametrize("device", WARP_DEVICES)


@pytest.fixture
def pair(make_env, device):
    return lambda **kwargs: (
        make_env(sim_backend="mujoco_warp", device=device, **kwargs),
        make_env(device="cpu", **kwargs),
    )


@on_each_device
def test_free_motion_agrees(pair):
    warp, cpu = pair(num_envs=16)
    actions = random_actions(cpu, 20)
    got, expected = (torch.stack([env.step(action)[0].cpu() for action in actions], dim=1) for env in (warp, cpu))
    free = expected[..., 20].amin(dim=1) > 0.05  # The tool stays clear of the table and the cube.
    assert free.sum() >= 12
    torch.testing.assert_close(got[free, :, :9], expected[free, :, :9], rtol=0, atol=1e-4)


@on_each_device
@pytest.mark.parametrize("env_id", EVERY_TASK_SLOWLY)
def test_each_task_moves_and_looks_as_on_the_cpu(request, device, env_id):
    """The expert's actions as it begins to move an object, the same again without feedback, and every camera."""
    found = compare_with_cpu(env_id, device)
    assert found["share_of_pixels_that_differ"] < 0.002
    if env_id in KNOWN_STILL:  # Only from here on, so that it excuses nothing above.
        request.applymarker(pytest.mark.xfail(strict=True, reason=KNOWN_STILL[env_id]))
    assert found["objects_moved_mm"] > 20
    if env_id in KNOWN_DRIFT:
        request.applymarker(pytest.mark.xfail(strict=True, reason=KNOWN_DRIFT[env_id]))
    assert found["median_drift_mm"] < 1


@on_each_device
def test_guards_and_force_limits_hold_an_arm_that_flails(pair):
    """The CPU measures each state's depth, and sets its own limits and gaps from it."""
    warp, cpu = pair(env_id="PickCube-v1", num_envs=16, control_mode="pd_joint_pos")
    ours, theirs = warp.world.physics, cpu.world.physics
    low, high = map(torch.tensor, (cpu.single_action_space.low, cpu.single_action_space.high))
    depths = []
    for action in torch.where(random_actions(cpu, 3) < 0, low, high).repeat_interleave(10, dim=0):
        for name in ("qpos", "qvel", "ctrl", "warmstart"):
            getattr(theirs, name).copy_(getattr(ours, name))
        depths += [depth for i in range(16) for pair, depth in theirs.overlaps(i) if "table-workspace" in pair]
        for env in (warp, cpu):
            env.step(action.to(env.device))
        model = ours._stages._model
        torch.testing.assert_close(model.actuator_forcerange.numpy(), theirs._force_ranges, **LOOSELY)
        torch.testing.assert_close(model.geom_gap.numpy().max(axis=1), theirs._gaps.max(axis=1), **LOOSELY)
    warp.check_faults()
    assert 0.003 < max(depths) < 0.015


@on_each_device
def test_a_tumble_is_slowed_as_on_the_cpu(pair):
    envs = pair(env_id="PlugCharger-v1")
    for env in envs:
        edit_state(env, "charger", [2, 10, 11, 12], [5.0, 12.0, 12.0, 12.0])
        for _ in range(10):
            env.step(None)
    torch.testing.assert_close(*(env.world.actor("charger").angular_velocity for env in envs), **LOOSELY)


@on_each_device
def test_a_close_camera_sees_the_inside_of_a_solid_only_from_within(pair):
    warp, cpu = pair(env_id=CLOSE_UP_TASK, num_envs=24, obs_mode="rgb+segmentation")
    robot = next(iter(cpu.get_state_dict()["articulations"]))
    arms = cpu.get_state_dict()["articulations"][robot][:, 13:20] + random_actions(cpu, 1)[0, :, :7]
    edit_state(cpu, robot, slice(13, 20), arms)
    warp.set_state_dict(cpu.get_state_dict())
    got, expected = (env.get_obs()["sensor_data"]["base_camera"]["segmentation"].cpu() for env in (warp, cpu))
    assert (got != expected).float().mean(dim=(1, 2, 3)).max() < 0.002


@on_each_device
@pytest.mark.parametrize(("env_id", "most"), [("PushCube-v1", 150), ("PickCube-v1", 250)])
def test_a_step_with_a_camera_and_a_reset_takes_few_operations(device, env_id, most):
    counts = count_step(env_id, Backend("mujoco_warp", parse_device(device)))
    assert 50 < counts.total() - counts["warp"] <= most
    assert 8 < counts["warp"] < 25


@on_each_device
def test_one_env_with_too_many_constraints_is_reset_and_many_are_an_error(make_env, device, capsys):
    env = make_env(num_envs=4, sim_backend="mujoco_warp", device=device, sim_config={"njmax": 12})
    vector = ManiSkillVectorEnv(env, recover=True)
    edit_state(env, "cube", 2, [0.5, 0.5, 0.02, 0.5])  # Only a cube on the table makes contacts.
    assert vector.step(None)[3].tolist() == [False, False, True, False]
    assert "env 2: there were more constraint rows" in capsys.readouterr().err
    edit_state(env, "cube", 2, [0.5, 0.02, 0.02, 0.5])
    with pytest.raises(SimulationError, match=r"env 1: .*njmax"):
        vector.step(None)


@on_each_device
def test_the_deterministic_mode_repeats_and_is_the_same_physics(make_env, device):
    arguments = {"num_envs": 4, "sim_backend": "mujoco_warp", "device": device}
    strict, usual = make_env(**arguments, sim_config={"deterministic": True}), make_env(**arguments)
    assert strict.world.physics._stages._model.opt.deterministic == 7
    first, second, other = (
        play(env, Expert(env), seed=0, steps=25).observations[-1] for env in (strict, strict, usual)
    )
    assert torch.equal(first, second)
    assert (first - other)[:, 28:31].norm(dim=1).median() < 1e-3  # The cubes.


@on_each_device
def test_a_policy_keeps_its_success(pair):
    policy, envs = load_policy(PICK_CUBE), pair(env_id="PickCube-v1", num_envs=64)
    on_warp, on_cpu = (play(env, policy, seed=1).success_once.float().mean().item() for env in envs)
    assert on_cpu > 0.8
    assert on_warp >= on_cpu - 0.05


@on_each_device
@pytest.mark.parametrize("setting", ["nconmax", "njmax"])
def test_an_overflow_names_the_setting_to_raise_and_an_env_only_if_one_is_to_blame(make_env, device, setting):
    env = make_env(sim_backend="mujoco_warp", device=device, sim_config={setting: 2})
    with pytest.raises(SimulationError, match=f"raise sim_config's {setting}") as raised:
        ManiSkillVectorEnv(env).step(None)
    assert ("env 0" in str(raised.value)) == (setting == "njmax")


@pytest.mark.parametrize("device", [None, *WARP_DEVICES])
def test_each_env_has_its_own_mass_and_friction_and_feels_its_contacts(device):
    box = Actor("box", (Box((0.02, 0.02, 0.02)),), pose=Pose((0.0, 0.0, 0.02)))
    spec = build_spec(Scene((), (*table_and_floor(), box), contact_sensors=(("table-workspace", "box"),)), 0.01)
    fields = ("body_mass", "body_inertia", "geom_friction")
    physics = (
        MujocoWarp(spec, 2, 5, parse_device(device), 16, 64, fields) if device else MujocoCpu(spec, 2, 5, 1, fields)
    )
    body = physics.model.body("box")
    physics.fields["body_mass"][1, body.id] *= 3
    physics.fields["body_inertia"][1, body.id] *= 3
    physics.fields["geom_friction"][1, body.geomadr[0], 0] = 0.6
    physics.update_constants(torch.ones(2, dtype=torch.bool, device=physics.qpos.device))
    physics.qvel[:, 0] = 0.5
    for _ in range(20):
        physics.step()
    assert physics.body_poses[:, -1, 0].tolist() == pytest.approx(
        [0.5**2 / (2 * mu * 9.81) for mu in (0.3, 0.6)], abs=0.005
    )
    assert physics.contact_forces.flatten().tolist() == pytest.approx(
        [0, 0, 0.064 * 9.81, 0, 0, 0.192 * 9.81], abs=1e-3
    )
    physics.clear(torch.tensor([True, False], device=physics.qpos.device))
    assert physics.contact_forces.any(dim=2).tolist() == [[False], [True]]
    physics.close()


@on_each_device
@pytest.mark.parametrize("scratch_bytes", [1, 1 << 29], ids=["one env at a time", "all at once"])
def test_the_parallel_launch_draws_the_cpus_images(pair, monkeypatch, scratch_bytes):
    monkeypatch.setattr(rasterizer, "SCRATCH_BYTES", scratch_bytes)
    views = {"render_mode": "rgb_array", "human_render_camera_configs": {"width": 201, "height": 150}}
    warp, cpu = pair(num_envs=5, obs_mode="rgb+depth+segmentation", **views)
    edit_state(
        cpu,
        "panda",
        slice(13, 20),
        cpu.get_state_dict()["articulations"]["panda"][:, 13:20] + random_actions(cpu, 1)[0, :, :7] / 2,
    )
    warp.set_state_dict(cpu.get_state_dict())
    for env in (warp, cpu):
        env.get_obs()
    got, expected = (
        env.reset(3, {"env_idx": [1, 4], "reuse_images": True})[0]["sensor_data"]["base_camera"] for env in (warp, cpu)
    )

    def close(first, second):
        return (first.cpu().int() - second).abs().amax(dim=-1) <= 1

    same = close(got["rgb"], expected["rgb"]) & close(got["depth"], expected["depth"])
    assert (same & (got["segmentation"].cpu() == expected["segmentation"])[..., 0]).float().mean() >= 0.999
    assert close(warp.render(), cpu.render()).float().mean() >= 0.999
    assert close(expected["rgb"], expected["rgb"].roll(1, 0)).float().mean() < 0.95  # The envs do differ.


@on_each_device
def test_wrist_cameras_sizes_and_randomised_looks_are_the_cpus(pair):
    warp, cpu = pair(env_id="PegInsertionSide-v1", num_envs=3, obs_mode="rgb+segmentation", randomization=True)
    got, expected = (env.reset(seed=1)[0]["sensor_data"] for env in (warp, cpu))
    for camera, images in expected.items():
        same = (got[camera]["rgb"].cpu().int() - images["rgb"]).abs().amax(dim=-1, keepdim=True) <= 2
        assert (same & (got[camera]["segmentation"].cpu() == images["segmentation"])).float().mean() >= 0.995


@pytest.mark.parametrize(
    "module", [cpu_kernels, gpu_kernels, kinematics_kernels, seeding_kernels, shadow_kernels, warp_kernels]
)
def test_our_kernels_compile_for_gpus(module, tmp_path):
    start_warp()
    wp.compile_aot_module(module, arch=[80, 90], module_dir=tmp_path, use_ptx=False)
    assert sorted(path.name.split(".")[-2] for path in tmp_path.rglob("*.cubin")) == ["sm80", "sm90"]


@on_each_device
def test_the_self_test_passes(device):
    assert self_test.differences(device) == []


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [("no motion", "joint positions"), ("no forces", "fingers' forces"), ("one friction", "sliding")],
)
def test_the_self_test_catches_wrong_physics(monkeypatch, fault, symptom):
    step = MujocoWarp.step

    def faulty(physics):
        if fault == "one friction":
            physics.fields["geom_friction"][:] = physics.fields["geom_friction"][:1].clone()
        if fault != "no motion":
            step(physics)
        if fault == "no forces":
            physics.contact_forces.zero_()

    monkeypatch.setattr(MujocoWarp, "step", faulty)
    assert symptom in " ".join(self_test.differences("cpu"))


@on_each_device
def test_a_run_and_its_checkpoint_move_between_backends(tmp_path, device, capsys):
    short = ["--render_mode=sensors", "--env_kwargs", "max_episode_steps=3"]
    folder = run_ppo("rgb", tmp_path, "--sim_backend=mujoco_warp", f"--device={device}", *short)
    assert json.loads((folder / "config.json").read_text())["sim_backend"] == "mujoco_warp"
    assert len(decode(folder / "videos/0.mp4")[0]) == 4
    run_ppo(
        "rgb", tmp_path, "--evaluate", f"--checkpoint={folder / 'final_ckpt.pt'}", "--no_cuda", "--no_capture_video"
    )
    on_cpu = float(capsys.readouterr().out.split("on mujoco_cpu: ")[1].split("return=")[1].split()[0])
    assert on_cpu == pytest.approx(read_metrics(folder)[-1]["eval/return"], abs=2e-3)


@on_each_device
def test_bench_has_bare_mujoco_warp_as_its_baseline(tmp_path, device):
    cli.main(
        [
            "bench",
            "--sim_backend=mujoco_warp",
            f"--device={device}",
            "--num_envs=2",
            "--steps=2",
            "--no_maniskill",
            f"--json={tmp_path / 'b.json'}",
        ]
    )
    results = json.loads((tmp_path / "b.json").read_text())
    assert results["machine"]["sim_backend"] == "mujoco_warp"
    assert {row["what"]: row["baseline"] for row in results["stepping"]}["state"] == "bare physics"
    assert [row["torch_operations"] > 0 for row in results["launches"]] == [True, True]


@pytest.mark.cuda
@pytest.mark.parametrize(("obs_mode", "flags"), [("state", []), ("rgb", ["--num_envs=1024"]), ("state", ["--compile"])])
def test_the_default_command_learns_on_the_gpu(tmp_path, obs_mode, flags, capsys):
    folder = run_ppo(obs_mode, tmp_path, *flags, tiny=False)
    assert json.loads((folder / "config.json").read_text())["sim_backend"] == "mujoco_warp"
    assert read_metrics(folder)[-1]["eval/success_once"] > 0.9
    assert "without CUDA graphs" not in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_step_never_waits_for_the_gpu(make_env):
    env = make_env(num_envs=8, obs_mode="rgb", sim_backend="mujoco_warp")
    action = torch.zeros(8, 8, device=env.device)
    env.step(action)
    torch.cuda.set_sync_debug_mode("error")
    try:
        observation, *_ = env.step(action)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert observation["sensor_data"]["base_camera"]["rgb"].is_cuda
