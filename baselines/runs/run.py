"""What a run does for any algorithm: the folder, the log, evaluation, checkpoints, resuming, signals and the score."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gymnasium
import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.evaluation.during_training import Evaluator, record_videos
from manibench.baselines.networks import default_agent
from manibench.baselines.networks.agent import Agent, AgentSpec
from manibench.baselines.networks.chunks import ChunkAgent
from manibench.baselines.networks.layers import SeparateCriticAgent
from manibench.baselines.policies.method import Method
from manibench.baselines.policies.policy import Policy
from manibench.baselines.policies.pretrained import output_beside
from manibench.baselines.policies.wrapper_state import (
    load_wrapper_states,
    read_wrapper_states,
    wrappers_with_unsaved_state,
)
from manibench.baselines.runs import devices, run_files
from manibench.baselines.runs.code_record import Namespace, is_edited_script
from manibench.baselines.runs.config import EpisodeSettings, RunConfig
from manibench.baselines.runs.demonstrations import Demonstrations, DemonstrationStarts, load_demonstrations
from manibench.baselines.runs.description import summary, task_caveats
from manibench.baselines.runs.interrupts import Interrupted, interruptible
from manibench.baselines.runs.introduction import introduction
from manibench.baselines.runs.journal import Journal
from manibench.baselines.runs.schedule import is_good_enough
from manibench.baselines.runs.setup import given_method, set_up
from manibench.baselines.runs.tracking import tagged
from manibench.baselines.runs.training_env import TrainingEnv
from manibench.baselines.runs.training_state import Stateful, TrainingState
from manibench.envs import BatchedEnv, SimulationError, UsageError

_SEEDS_BETWEEN_RANKS = 1_000_003
_PARTS_IN_GRAPHS = ("make_agent", "make_encoder", "distribution", "minibatch_loss", "extra_loss")


@dataclass(frozen=True)
class Result:
    """What `train` returns."""

    folder: Path
    """The run's folder; with `evaluate`, the checkpoint's."""
    policy: Policy
    metrics: dict[str, float]
    """The final evaluation's, such as `success_once`."""


def started(
    config: RunConfig,
    method: Method | type[Method] | None = None,
    *,
    make_agent: Callable[[AgentSpec], Agent] = default_agent,
    extra_loss: Callable[..., Tensor] | None = None,
) -> "Run":
    """Begin a run, or resume one. Use it in a `with` statement. The arguments are as for `train`.

    Example:
        with started(config) as run:
            env = run.make_env(EpisodeSettings(num_envs=64))
            optimizer = torch.optim.Adam(run.agent.parameters())
            run.keep(optimizer=optimizer)
            for progress in run.iterations():
                run.log(learn(env, run.agent, optimizer), group="losses")
    """
    given = given_method(config, method, {"make_agent": make_agent, "extra_loss": extra_loss})
    return Run(config, given, script=sys._getframe(1).f_globals)


class Run:
    """From `started`. An algorithm makes its envs, says what to `keep`, and then goes through `iterations`."""

    config: RunConfig
    method: Method
    """The given one, or that of the checkpoint or the resumed run."""
    device: torch.device
    """The networks'."""
    agent: Agent
    """It is evaluated and saved. It has the weights of any checkpoint."""
    policy: Policy
    generator: torch.Generator
    """Seeded, on `device`, and restored on resuming, as torch's global generator is."""
    task: BatchedEnv
    """The evaluation's env, for reading its sizes and limits."""
    starts_untrained: bool
    """Whether the weights are new."""
    result: Result
    """Once `iterations` has ended."""

    def __init__(self, config: RunConfig, method: Method, script: Namespace) -> None:
        self.config = config
        self._given = method
        self._script = script
        self._envs: list[TrainingEnv] = []
        self._notes: list[str] = []
        self._differences: list[str] = []
        self._row: dict[str, float] | None = None
        """The metrics of the iteration under way."""

    def __enter__(self) -> Self:
        config = self.config
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.memory_advice(config.memory_advice))
            self._signals = stack.enter_context(interruptible())
            self._setup = setup = set_up(config, self._given, self._script, stack)
            self.method, self.device, self.task = setup.method, setup.device, setup.eval_env.base_env
            self.policy, self.agent, self.starts_untrained = setup.policy, setup.policy.agent, setup.start is None
            seed = config.seed + _SEEDS_BETWEEN_RANKS * ranks.index()
            self.generator = torch.Generator(self.device).manual_seed(seed)
            resumed = setup.start if setup.resumed_from is not None else None
            self._first_iteration = 0 if resumed is None else resumed.step // config.batch_size
            self._state = TrainingState(self.generator, setup.resumed_from, resumed.training if resumed else None)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @functools.cached_property
    def folder(self) -> Path:
        """The run's own. It is made and locked when it is first needed."""
        if self.config.evaluate:
            return output_beside(str(self.config.checkpoint)).parent
        leads = ranks.index() == 0
        return ranks.broadcast(self._stack.enter_context(run_files.claimed_folder(self.config)) if leads else Path())

    @functools.cached_property
    def demos(self) -> Demonstrations | None:
        """Those of `--demos`, as this run's agent would have observed them."""
        if self.config.demos is None:
            return None
        if self._setup.record.wrappers or (self.agent.memory_size and not isinstance(self.agent, ChunkAgent)):
            raise UsageError("--demos learns from single steps, so it takes no wrappers and no agent with memory.")
        demos = load_demonstrations(self.config, self._setup.make_env, self.device)
        self._state.note_demos(demos.digest())
        return demos

    @functools.cached_property
    def critic_thread(self) -> Executor | None:
        """For `GradientStep`, where a core is spare and the preset's critic shares nothing with its actor."""
        has_core = self.device.type == "cpu" and torch.get_num_threads() == 1 and devices.cpu_threads(self.config) > 1
        is_separate = isinstance(self.agent, SeparateCriticAgent) and not self.method.replacement("make_agent")
        return self._stack.enter_context(devices.helper_thread()) if has_core and is_separate else None

    def allows_graphs(self, wanted: bool) -> bool:
        """Whether to use CUDA graphs, given `--cudagraphs`. A user's own code goes into one only if they typed that.

        A graph repeats tensor operations and no Python, so it would miss a schedule, or a branch, without a sign.
        """
        if wanted and self.device.type != "cuda":
            raise UsageError("--cudagraphs needs the networks on a GPU, and this run has them on the CPU.")
        is_asked_for = "cudagraphs" in self.config.given_flags
        parts = filter(None, map(self.method.replacement, _PARTS_IN_GRAPHS))
        # Our own methods, such as SAC's, replace parts too.
        has_users_parts = any(getattr(part, "__module__", None) != Method.__module__ for part in parts)
        if wanted and not is_asked_for and (has_users_parts or is_edited_script(self._script)):
            self._notes.append(
                "This runs without CUDA graphs, which would not run your own Python again. If your network and your "
                "loss have only tensor operations, add --cudagraphs."
            )
            return False
        if wanted and self.agent.memory_size:
            self._notes.append("The update runs without CUDA graphs, because the agent has memory.")
        return wanted

    def make_env(self, settings: EpisodeSettings, demo_starts: float = 0.0) -> TrainingEnv:
        """This rank's share of the training envs, in the method's wrappers. The run logs, saves and restores them.

        With `--demos`, the share `demo_starts` of the episodes start from one of their states.
        """
        config = self.config
        settings.check(self.task, config.env_kwargs)
        demos = self.demos if demo_starts else None
        env: gymnasium.Env = self._stack.enter_context(
            self._setup.make_env(settings.envs_of_one_rank(), settings.reconfiguration_freq)
        )
        if self._setup.resumed_from is None:
            load_wrapper_states(env, self.policy.wrapper_states)
        if demos is not None:
            env = DemonstrationStarts(env, demos, demo_starts)
            self._differences.append(f"training episodes: {demo_starts:.0%} start from the demonstrations' states")
        if settings.stagger_episodes:
            self._differences.append("first episodes: cut short to stagger the envs (--no_stagger_episodes)")
        folder = self.folder
        if ranks.index() == 0 and not self._envs and config.capture_video and (every := config.save_train_video_freq):
            steps = max(1, config.batch_size // settings.num_envs)
            env = record_videos(
                env,
                config,
                folder / "train_videos",
                save_video_trigger=lambda step: (self._first_iteration + step // steps) % every == 0,
                max_steps_per_video=steps,
                save_on_reset=False,
            )
        training_env = TrainingEnv(env, settings, config.seed, dump_dir=folder / "diverged")
        self._stack.callback(training_env.close)
        if names := wrappers_with_unsaved_state(env):
            self._notes.append(
                f"If training changes the tensors of {', '.join(names)}, add state_dict() and load_state_dict(state). "
                "Without those, evaluations and a resumed run start from new ones."
            )
        self._state.add("envs", len(self._envs), training_env)
        self._envs.append(training_env)
        return training_env

    def keep(self, **objects: Stateful) -> None:
        """Save each one's `state_dict()` in the checkpoints. In a resumed run, load it now."""
        for name, kept in objects.items():
            self._state.add("kept", name, kept)

    def keep_large(self, **objects: Stateful) -> None:
        """As `keep`, for such things as a replay buffer: in a file of their own, of which only the newest stays."""
        for name, kept in objects.items():
            self._state.add("large", name, kept)

    def log(self, metrics: Mapping[str, Tensor | float], group: str) -> None:
        """Add scalars to this iteration's row, as `GROUP/NAME` and as means over the ranks.

        The run stops, and saves nothing more, if one of the group `losses` is not finite.
        """
        if self._row is None:
            raise UsageError("Call run.log inside the loop over run.iterations().")
        for name, value in metrics.items():
            if (shape := getattr(value, "shape", ())) and math.prod(shape) != 1:
                raise UsageError(f"The metric {name} must be one number, got shape {list(shape)}. Take its mean.")
        self._row |= ranks.to_numbers(tagged(group, dict(metrics)))

    def iterations(self) -> Iterator[float]:
        """Yields the share of the run that is done, before each iteration of `config.batch_size` steps.

        Between two it saves and evaluates if it is time, and stops if a signal has come. After the last it scores
        the policy by the protocol, and sets `result`.
        """
        config = self.config
        if config.evaluate:
            self.evaluate()
            return
        if config.demos is not None and "demos" not in vars(self):
            raise UsageError(f"{config.algorithm} does not use --demos.")
        folder, journal = self.folder, None
        if ranks.index() == 0:
            print(introduction(self._setup, folder, self._notes, self._differences), flush=True)
            journal = self._stack.enter_context(Journal(self._setup, folder, self._first_iteration))
        self._state.restore_generators()
        self._signals.hold_back()
        for done in itertools.count(self._first_iteration):
            evaluation = self._between_iterations(done, journal)
            if done == config.num_iterations or is_good_enough(evaluation, config.stop_at_success):
                break
            self._row = {}
            for env in self._envs:
                env.follow_schedule(done * config.batch_size)
            yield done / config.num_iterations
            row = self._finished_row(done + 1)
            if journal:
                journal.log_iteration(done + 1, row)
        if journal:
            self._signals.release()
            journal.finish()
        self.result = Result(folder, self.policy, ranks.broadcast(evaluation))

    def evaluate(self) -> Result:
        """What `--evaluate` does in place of training."""
        config, videos = self.config, self.folder / "test_videos"
        evaluator = Evaluator(self._setup.eval_env, config, config.seed, videos, save_trajectory=True)
        with contextlib.closing(evaluator):
            metrics, video = evaluator(self.policy)
        print(f"{config.env_id} on {self._setup.backend.name}: {summary(metrics)}", *task_caveats(self.task), sep="\n")
        if video is not None:
            print(f"Video: {video}")
        self.result = Result(self.folder, self.policy, metrics)
        return self.result

    def _between_iterations(self, done: int, journal: Journal | None) -> dict[str, float]:
        """Returns the evaluation's metrics, if there was one."""
        wishes = ranks.gather((journal is not None and journal.is_time_to_save(done), self._signals.caught))
        signal = next((number for _, number in wishes if number is not None), None)
        if wishes[0][0] or signal is not None:
            self._save(done, journal)
        if signal is not None:
            raise Interrupted(signal)
        evaluation = {}
        if journal is not None and journal.evaluates(done):
            if ranks.count() == 1:  # It has just been saved, so a signal need not wait.
                self._signals.release()
            with self._own_random_numbers():
                evaluation = journal.evaluate(done)
            self._signals.hold_back()
        elif journal is not None and done == 0:
            with self._own_random_numbers():
                journal.measure_start()
        return evaluation if self.config.stop_at_success is None else ranks.broadcast(evaluation)

    def _own_random_numbers(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else [])

    def _save(self, done: int, journal: Journal | None) -> None:
        if self._envs:
            self.policy.wrapper_states = read_wrapper_states(self._envs[0].env)
        training = None
        if self.config.save_model:
            self._state.write_large(run_files.checkpoint_path(self.folder, done))
            training = self._state.of_all_ranks()
        if journal:
            journal.save(done, training)

    def _finished_row(self, iteration: int) -> dict[str, float]:
        row, self._row = ranks.mean_numbers(self._row or {}), None
        losses = (tag for tag in row if tag.startswith("losses/") and tag != "losses/explained_variance")
        if bad := sorted(tag for tag in losses if not math.isfinite(row[tag])):
            raise SimulationError(
                f"Training stopped in iteration {iteration}, as {', '.join(bad)} stopped being finite. The checkpoints "
                "are from before that. Check your own network or loss, if any, or lower --learning_rate."
            )
        for number, env in enumerate(self._envs):
            row |= {f"env_{number}/{tag}" if number else tag: value for tag, value in env.take_metrics().items()}
        return dict(sorted(row.items()))
