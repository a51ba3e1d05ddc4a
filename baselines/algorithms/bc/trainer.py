"""Behaviour cloning, from top to bottom."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from manibench.baselines.algorithms.bc.agent import ActionChunks, ChunkAgent
from manibench.baselines.algorithms.bc.config import PRESET_VERSION, BcConfig
from manibench.baselines.networks.agent import Inputs
from manibench.baselines.networks.optimizer import Optimizer
from manibench.baselines.runs import run_files
from manibench.baselines.runs.demonstrations import Demonstrations, check_same_demos, load_demonstrations
from manibench.baselines.runs.interrupts import Interrupted
from manibench.baselines.runs.reporting import Reporter
from manibench.baselines.runs.run import Result, Run, evaluate_checkpoint, given_parts, started
from manibench.baselines.runs.schedule import is_good_enough
from manibench.envs import SimulationError, UsageError
from manibench.envs.utils.tensors import owned, tree_map

_USES_OF_AN_IMAGE = 4
"""Finding an image's keypoints takes longer than learning from them, so they serve in this many minibatches."""


def train(config: BcConfig) -> Result:
    """Clone `config.demos`, or with `config.evaluate` only evaluate a checkpoint."""
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(started(config, given_parts(config, ActionChunks), check_memory=lambda *_: None))
        if config.evaluate:
            return evaluate_checkpoint(config, run)
        demos = load_demonstrations(config, run.eval_env, run.device)
        cloner, first = _Cloner(config, run, demos), 0
        if run.resumed:
            cloner.restore(run.resumed[0], run.resumed[1].training or {})
            first = run.resumed[1].step // config.batch_size
        elif config.checkpoint is None:
            demos.fit_normalisers(run.policy.agent)
        folder = stack.enter_context(run_files.claimed_folder(config))
        print(_introduction(config, run, demos, folder), flush=True)
        reporter = stack.enter_context(Reporter(config, run, folder, first, PRESET_VERSION))
        for done in itertools.count(first):
            reporter.hold(done, cloner.snapshot())
            if run.signals.caught is not None:
                raise Interrupted(run.signals.caught)
            evaluation = reporter.between_iterations(done, reporter.is_time_to_save(done))
            if done == config.num_iterations or is_good_enough(evaluation, config.stop_at_success):
                break
            reporter.log_iteration(done + 1, cloner.learn(share_done=done / config.num_iterations))
        reporter.finish()
        return Result(folder, run.policy, evaluation)


class _Cloner:
    def __init__(self, config: BcConfig, run: Run, demos: Demonstrations) -> None:
        self._config, self._demos, self._digest = config, demos, demos.digest()
        self._agent = cast(ChunkAgent, run.policy.agent)
        self._optimizer = Optimizer(self._agent, config.learning_rate, self._agent.hidden_layers())
        self._generator = torch.Generator(run.device).manual_seed(config.seed)

    def learn(self, share_done: float) -> dict[str, float]:
        """One iteration."""
        agent, losses = self._agent.train(), []
        self._optimizer.learning_rate = self._config.learning_rate * (1 - share_done)
        for inputs, labels in self._minibatches():
            # With the absolute error, the few steps at which a gripper closes are outvoted, and it never does.
            loss = torch.nn.functional.mse_loss(agent.chunk(inputs), labels)
            loss.backward()
            self._optimizer.step(skip=loss.new_zeros(()))
            agent.zero_grad()
            losses.append(loss.detach())
        if not math.isfinite(mean := torch.stack(losses).mean().item()):
            raise SimulationError("Training stopped, as the loss stopped being finite. Lower --learning_rate.")
        return {"losses/imitation": mean, "charts/learning_rate": self._optimizer.learning_rate}

    def _minibatches(self) -> Iterator[tuple[Inputs, Tensor]]:
        """Prepared inputs, and the chunks of actions that follow them. Past an episode's end its last one repeats."""
        agent, demos, size = self._agent, self._demos, self._config.minibatch_size
        uses = 1 if agent.spec.image_shape is None else _USES_OF_AN_IMAGE
        rows = demos.sample(self._config.batch_size // uses, self._generator)
        parts = (demos.prepared(agent, some) for some in rows.split(size))
        kept = [{key: value for key, value in part.items() if key != "rgb"} for part in parts]
        inputs = tree_map(lambda *each: torch.cat(each), *kept)
        ahead = torch.arange(agent.chunk_size, device=rows.device)
        labels = demos.actions[torch.minimum(rows[:, None] + ahead, demos.last_rows[rows, None])]
        for _ in range(uses):
            for chosen in torch.randperm(len(rows), generator=self._generator, device=rows.device).split(size):
                yield {key: value[chosen] for key, value in inputs.items()}, labels[chosen]

    def snapshot(self) -> dict[str, Any]:
        return {
            "optimizer": owned(self._optimizer.state),
            "generator": self._generator.get_state(),
            "demos": self._digest,
        }

    def restore(self, path: Path, training: dict[str, Any]) -> None:
        try:
            check_same_demos(training, self._digest)
            self._optimizer.restore(training["optimizer"])
            self._generator.set_state(training["generator"])
        except (LookupError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"Cannot resume from {path}: {error}. Start from its weights with --checkpoint."
            ) from error


def _introduction(config: BcConfig, run: Run, demos: Demonstrations, folder: Path) -> str:
    limit = run.eval_env.base_env.max_episode_steps
    lines = [
        f"{config.env_id} from {config.obs_mode}, by behaviour cloning on {run.device}, writing to {folder}",
        f"  {len(demos.lengths):,} demonstrations from {config.demos}, of {statistics.median(demos.lengths):.0f} steps "
        "at the median",
    ]
    if too_long := sum(length > limit for length in demos.lengths):
        lines.append(
            f"  {too_long:,} of them pass the time limit of {limit} steps. For a longer one, which is reported as a "
            f"departure from the protocol, add --env_kwargs max_episode_steps={max(demos.lengths)}."
        )
    return "\n".join(lines)
