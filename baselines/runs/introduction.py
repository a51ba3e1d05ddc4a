"""What a run prints as it starts."""

from pathlib import Path

from manibench.baselines import ranks
from manibench.baselines.networks.features import encoder_name
from manibench.baselines.presets import task_with_preset
from manibench.baselines.runs.setup import Setup, unmet_flags
from manibench.envs.world.randomization import check_randomization


def introduction(setup: Setup, folder: Path, notes: list[str], differences: list[str]) -> str:
    """What the run resolved to, how it differs from ManiSkill's, and which flags restore that."""
    config, record, task = setup.config, setup.record, setup.eval_env.base_env
    learners = f"{setup.device} x {ranks.count()} ranks" if ranks.count() > 1 else setup.device
    sizes = [f"{name.removesuffix('_size')} {getattr(config, name):,}" for name in config.derived if "_size" in name]
    choices = {
        "control_mode": config.control_mode,
        "encoder": encoder_name(setup.policy.agent),
        "optimizer": getattr(config, "optimizer", None),
    }
    lines = [
        f"{config.env_id} from {config.obs_mode}, preset {config.preset}, "
        f"simulated by {task.sim_backend} on {task.device}, learning on {learners}, writing to {folder}",
        "  " + " ".join(f"{name}={getattr(config, name)}" for name in config.shown),
        f"  {config.num_iterations:,} iterations, {', '.join(sizes)}",
        "  " + " ".join(f"{name}={value}" for name, value in choices.items() if value is not None),
    ]
    if method := [part for part in (config.method, record.summary()) if part]:
        lines.append(" ".join([f"Method: {', '.join(method)}", *(f"{k}={v}" for k, v in record.flags.items())]))
    source = task_with_preset(config.env_id)
    if (config.algorithm, config.preset) == ("ppo", "tuned") and source != config.env_id:
        lines.append(f"{config.env_id} inherits the preset of {source}, of which it is a subclass.")
    is_new_tuned_network = config.preset == "tuned" and not setup.start and not setup.method.replacement("make_agent")
    if is_new_tuned_network and setup.eval_env.hides_ignored_columns:
        lines.append(
            "The wrappers change the state's values, so the network cannot mask the fingers' velocities, which PhysX "
            "reports differently. The policy may do worse in ManiSkill."
        )
    for name, needs in unmet_flags(config, setup.policy.agent.spec, setup.method).items():
        lines.append(f"The run goes without the preset's --{name}, which needs {needs}.")
    if task.sim_backend.startswith("physx") and config.sim_backend == "auto":
        lines.append(f"manibench has not ported {config.env_id}, so ManiSkill simulates it.")
    lines += [*notes, "Differences from ManiSkill's baseline:"]
    lines += [f"  {difference}" for difference in [*_differences(setup), *differences] or ["none"]]
    return "\n".join(lines)


def _differences(setup: Setup) -> list[str]:
    config, env, image_shape = setup.config, setup.eval_env.base_env, setup.policy.agent.spec.image_shape
    found = []
    if not env.sim_backend.startswith("physx"):
        found.append("engine: MuJoCo and our rasterizer (--sim_backend physx_cuda or physx_cpu runs ManiSkill's)")
    if config.preset == "tuned" and "maniskill" in config.preset_versions:
        found.append("network and settings: our own (--preset maniskill restores ManiSkill's)")
    if (
        "control_mode" not in config.given_flags
        and "_ee_" in str(config.control_mode)
        and not (config.demos or setup.start)
    ):
        found.append(f"control: {config.control_mode} (--control_mode pd_joint_delta_pos restores ManiSkill's)")
    if image_shape is not None and "sensor_configs" in env.env_kwargs:
        found.append(f"images: {image_shape[1]}x{image_shape[0]} (--image_size None restores the task's cameras)")
    if config.demos is not None:
        found.append(f"NOT from scratch: it imitates {config.demos}. Evaluation starts from the task's own resets")
    if config.checkpoint is not None:
        demos = setup.start and setup.start.provenance.get("demos")
        history = f", which learned from the demonstrations of {demos}" if demos and config.demos is None else ""
        found.append(f"NOT from scratch: it starts from {config.checkpoint}{history}")
    if config.privileged:
        found.append("NOT from pixels alone: the simulator's state trains the encoder and the critic")
    if env.env_kwargs.get("randomization"):
        found.append(f"domain randomisation: {check_randomization(env.env_kwargs['randomization'])}")
    return found
