"""What a PPO run prints as it starts."""

from pathlib import Path

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.presets import task_with_preset
from manibench.baselines.networks.optimizer import guess_hidden_layers
from manibench.baselines.runs.run import Run
from manibench.envs.world.randomization import check_randomization

_SHOWN = (
    "num_envs", "num_steps", "num_minibatches", "update_epochs", "total_timesteps", "learning_rate", "anneal_lr",
    "gamma", "gae_lambda", "target_kl", "partial_reset", "num_eval_envs", "eval_freq", "seed",
)  # fmt: skip


def introduction(config: Config, run: Run, folder: Path) -> str:
    """What the run resolved to, how it differs from ManiSkill's, and which flags restore that."""
    env, agent = run.eval_env.base_env, run.policy.agent
    learners = f"{run.device} x {ranks.count()} ranks" if ranks.count() > 1 else run.device
    lines = [
        f"{config.env_id} from {config.obs_mode}, preset {config.preset}, "
        f"simulated by {env.sim_backend} on {env.device}, learning on {learners}, writing to {folder}",
        "  " + " ".join(f"{name}={getattr(config, name)}" for name in _SHOWN),
        f"  {config.num_iterations:,} iterations, batch {config.batch_size:,}, minibatch {config.minibatch_size:,}",
    ]
    if method := [part for part in (config.method, run.record.summary()) if part]:
        lines.append(" ".join([f"Method: {', '.join(method)}", *(f"{k}={v}" for k, v in run.record.flags.items())]))
    if config.preset == "tuned" and (source := task_with_preset(config.env_id, config.obs_mode)) != config.env_id:
        lines.append(f"{config.env_id} inherits the preset of {source}, of which it is a subclass.")
    if config.optimizer == "muon" and agent.hidden_layers() is None:
        guessed = guess_hidden_layers(agent)
        names = ", ".join(name for name, layer in agent.named_modules() if layer in guessed) or "no layer"
        lines.append(f"Muon trains {names}, by a guess from the sizes. Define the agent's hidden_layers to choose.")
    if config.cudagraphs and (reason := why_no_update_graph(config, run)):
        lines.append(f"The update runs without CUDA graphs, because {reason}.")
    if env.sim_backend.startswith("physx") and config.sim_backend == "auto":
        lines.append(f"manibench has not ported {config.env_id}, so ManiSkill simulates it.")
    lines.append("Differences from ManiSkill's baseline:")
    lines += [f"  {difference}" for difference in _differences(config, run) or ["none"]]
    return "\n".join(lines)


def why_no_update_graph(config: Config, run: Run) -> str | None:
    if run.policy.agent.memory_size:
        return "the agent has memory"
    if run.parts.extra_loss is not None and "cudagraphs" not in config.given_flags:
        # Losses often follow a schedule in Python, which no check can see before it changes.
        return "a graph would not run your loss's Python again. If it has only tensor operations, add --cudagraphs"
    return None


def _differences(config: Config, run: Run) -> list[str]:
    env, image_shape = run.eval_env.base_env, run.policy.agent.spec.image_shape
    found = []
    if not env.sim_backend.startswith("physx"):
        found.append("engine: MuJoCo and our rasterizer (--sim_backend physx_cuda or physx_cpu runs ManiSkill's)")
    if config.preset == "tuned":
        found.append("network and PPO settings: our own (--preset maniskill restores ManiSkill's)")
    if image_shape is not None and "sensor_configs" in env.env_kwargs:
        found.append(f"images: {image_shape[1]}x{image_shape[0]} (--image_size None restores the task's cameras)")
    if config.demos is not None:
        found.append(
            f"NOT from scratch: it imitates {config.demos}, and {config.demo_starts:.0%} of training episodes start "
            "from its states, which raises train/ success. Evaluation starts from the task's own resets"
        )
    if config.privileged:
        found.append("NOT from pixels alone: the simulator's state trains the encoder and the critic (--no_privileged)")
    if env.env_kwargs.get("randomization"):
        found.append(f"domain randomisation: {check_randomization(env.env_kwargs['randomization'])}")
    if config.stagger_episodes:
        found.append("first episodes: cut short to stagger the envs (--no_stagger_episodes)")
    return found
