"""What a run's first rank writes as it goes: evaluations, checkpoints, metrics and the progress bar."""

import contextlib
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.evaluation.protocol import planned, score
from manibench.baselines.evaluation.scores import Evaluation
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.runs import description, devices, ending, run_files
from manibench.baselines.runs.description import summary
from manibench.baselines.runs.saving import Saver
from manibench.baselines.runs.schedule import EvaluationSchedule, is_good_enough
from manibench.baselines.runs.setup import Setup
from manibench.baselines.runs.tracking import Tracker, tagged
from manibench.envs import make
from manibench.envs.utils.files import write_json

_EPISODES_AT_THE_START = 32


class Journal(contextlib.ExitStack):
    """Opens the run's logs, from `first_iteration` on. Leaving the context closes them."""

    def __init__(self, setup: Setup, folder: Path, first_iteration: int) -> None:
        super().__init__()
        config, task = setup.config, setup.eval_env.base_env
        step = first_iteration * config.batch_size
        earlier = run_files.read_description(folder) if config.is_resumed else None
        kept = run_files.rewind(folder, config, step) if config.is_resumed else []
        if config.is_resumed:
            print(f"Resuming at step {step:,}.", flush=True)
        described, provenance = description.write_description(setup, folder, earlier)
        self._config = config
        self._setup = setup
        self._folder = folder
        self._first_iteration = first_iteration
        self._last_row = kept[-1] if kept else {}
        self._has_start = any("start/episodes" in row for row in kept)
        self._saver = Saver(config, folder, setup.policy, setup.record, provenance)
        self._evaluator = Evaluator(setup.eval_env, config, config.seed, folder / "videos", film_in=self._video_env())
        self.callback(self._evaluator.close)
        # Training videos would start Warp on this thread at the same time.
        if task.sim_backend == "mujoco_cpu" and devices.cpu_threads(config) > 1 and not config.save_train_video_freq:
            self._evaluator.warm_up(self.enter_context(devices.helper_thread()))
        self._tracker = self.enter_context(Tracker(config, folder, described, kept))
        evaluation_steps = config.num_eval_envs * self._evaluator.num_steps
        self._schedule = EvaluationSchedule(config, evaluation_steps)
        for row in kept:
            self._schedule.note(row)
        self._started = time.perf_counter()
        self._success: dict[str, str] = {}
        self.push(self._say_how_to_resume)
        self.progress = tqdm(
            initial=step,
            total=config.num_iterations * config.batch_size,
            unit=" steps",
            unit_scale=True,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )
        self.callback(self.progress.close)

    def is_time_to_save(self, done: int) -> bool:
        return self.evaluates(done) or done == self._first_iteration or self._saver.due

    def save(self, done: int, training: dict[str, Any] | None) -> None:
        self._tracker.sync()
        self._saver.save(done, training)

    def evaluates(self, done: int) -> bool:
        return self._schedule.is_due(done) or self._was_evaluated(done)

    def evaluate(self, done: int) -> dict[str, float]:
        """Of the policy that has just been saved."""
        step = done * self._config.batch_size
        if self._was_evaluated(done):
            metrics = {tag[5:]: value for tag, value in self._last_row.items() if tag.startswith("eval/")}
            self._save_if_final(done, metrics)
            return metrics
        started = time.perf_counter()
        metrics, video = self._evaluator(self._setup.policy, title=f"after {step:,} training steps")
        self.progress.write(f"step {step:,}: {summary(metrics)}")
        self._saver.save_if_best(metrics)
        self._save_if_final(done, metrics)
        self._log(step, tagged("eval", metrics) | {"time/eval_time": time.perf_counter() - started}, video)
        self._show_success("eval", metrics.get("success_once"))
        return metrics

    def measure_start(self) -> None:
        """Where step 0 has no evaluation, a few unfilmed episodes give the learning curve its first point."""
        config = self._config
        episodes = min(_EPISODES_AT_THE_START, config.num_eval_envs, config.protocol_episodes)
        if episodes and not self._has_start and "eval_untrained" not in config.given_flags:
            self._log(0, tagged("start", self._score(episodes).means | {"episodes": episodes}))

    def log_iteration(self, iteration: int, metrics: dict[str, float]) -> None:
        samples = self._config.batch_size
        speed = (iteration - self._first_iteration) * samples / (time.perf_counter() - self._started)
        self._log(iteration * samples, metrics | {"charts/SPS": speed})
        self._show_success("train", metrics.get("train/success_once"))
        self.progress.update(samples)

    def finish(self) -> None:
        """Score the final policy by the protocol, send it to W&B, and say where everything is."""
        config, final = self._config, self._saver.latest
        assert final is not None
        self.progress.close()
        path = self._folder / "final_ckpt.pt"
        scores: dict[str, Any] = {}
        if config.protocol_episodes:
            result = self._score(config.protocol_episodes)
            write_json(self._folder / "protocol.json", description.describe_score(result, final, path))
            scores = result.means | {"caveats": " ".join(result.caveats)}
            heading = "Score, with departures" if result.departures else "By the protocol"
            print(f"{heading}: {summary(result.means | {'episodes': len(result.episodes)})}", *result.caveats, sep="\n")
        self._tracker.log_results(tagged("protocol", scores), path if config.save_model else None)
        ending.draw_learning_curve(config, self._folder, self._setup.eval_env.base_env)
        print(ending.final_summary(self._setup, self._folder), flush=True)

    def _score(self, episodes: int) -> Evaluation:
        """Of the present policy, on the protocol's first episodes."""
        policy, backend = self._setup.policy, self._setup.backend
        where = {
            "sim_backend": backend.name,
            "device": backend.device,
            "num_threads": devices.cpu_threads(self._config),
        }
        arguments, num_envs = planned(policy, where, episodes=episodes)
        with contextlib.closing(make(**arguments, num_envs=num_envs)) as env:
            return score(env, policy, episodes)

    def _was_evaluated(self, done: int) -> bool:
        """Before the run was resumed."""
        return self._last_row.get("step") == done * self._config.batch_size and "eval/episodes" in self._last_row

    def _video_env(self) -> AgentInputs | None:
        """A small env for the videos, if the simulator would draw every evaluation env to show a few."""
        config, task = self._config, self._setup.eval_env.base_env
        shows_few = config.capture_video and config.num_video_envs < config.num_eval_envs
        if not shows_few or task.draws_envs_singly:
            return None
        return self.enter_context(self._setup.make_env(config.num_video_envs, task.reconfiguration_freq))

    def _log(self, step: int, metrics: dict[str, float], video: Path | None = None) -> None:
        self._tracker.log(step, metrics, video)
        self._schedule.note({"step": step, **metrics})

    def _save_if_final(self, done: int, evaluation: dict[str, float]) -> None:
        """`Saver.save` has already done so for a run that went its whole length."""
        config = self._config
        if done < config.num_iterations and is_good_enough(evaluation, config.stop_at_success):
            self._saver.save_final()
            self.progress.write(f"Stopping, as success_once has reached --stop_at_success {config.stop_at_success}.")

    def _say_how_to_resume(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None and issubclass(error_type, KeyboardInterrupt) and (path := self._saver.path):
            module = [] if self._config.import_module is None else ["--import_module", self._config.import_module]
            print(
                f"Saved {path}. Carry on with: {shlex.join(['--resume', str(path.parent), *module])}", file=sys.stderr
            )

    def _show_success(self, source: str, rate: float | None) -> None:
        if rate is not None:
            self._success[f"{source} success"] = f"{rate:.0%}"
            self.progress.set_postfix(self._success, refresh=False)
