"""Run by torchrun, or alone as the reference: `two_ranks.py FOLDER [die]`."""

import contextlib
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch

from manibench.baselines import AgentSpec, Method, Rollout, configure, default_agent, ppo_loss, ranks, train
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.learning import graphs
from manibench.baselines.ppo import Learner
from manibench.baselines.runs.training_state import TrainingState

sys.path.insert(0, str(Path(__file__).parent.parent))
from tape import capture_on_tape

graphs.capture_on_cuda = capture_on_tape
folder, dies = Path(sys.argv[1]), sys.argv[2:] == ["die"]
rank, count = ranks.index(), ranks.count()


def update_on_a_share_of_one_batch(graphed=False, contrary=False):
    torch.manual_seed(0)
    agent = default_agent(AgentSpec("tuned", 2, 5))
    columns = torch.randn(3, 8, 9) + torch.arange(8.0)[:, None] / 4  # The ranks' statistics differ.
    states, actions, values, advantages = columns.chunk(count, dim=1)[rank].split([5, 2, 1, 1], dim=2)
    with torch.no_grad():
        states = torch.stack([agent.prepare({"state": step}, True)["state"] for step in states])
        old = agent.distribution(agent.actor_mean(states).flatten(0, 1), {}).log_probability(actions.flatten(0, 1))
    rollout = Rollout(
        {"state": states}, actions, old.view(3, -1), values[..., 0], None, None, None, EpisodeTotals(), {}
    )
    config = configure(num_envs=8, num_steps=3, num_minibatches=1, update_epochs=30, target_kl=0.05, learning_rate=1e-3)

    class GivenAdvantages(Method):
        def estimate_advantages(self, rollout, config):
            return advantages[..., 0]

        def minibatch_loss(self, *arguments):
            loss, metrics = ppo_loss(*arguments)
            return -loss if contrary else loss, metrics

    learner = Learner(config, agent, GivenAdvantages(), torch.Generator(), graphs=graphed)
    learner.update(rollout, progress=0)
    return agent.state_dict() | {"steps": learner.step.state_dict()["actor_logstd"]["step"]}


seen = []


def watch(agent, batch, prediction):
    if dies and rank == 1:
        os._exit(7)
    seen.append(batch.actions)
    return torch.zeros(())


@contextlib.contextmanager
def calls_of(module, name):
    original, calls = getattr(module, name), []
    setattr(module, name, lambda *arguments: calls.append(name) or original(*arguments))
    yield calls
    setattr(module, name, original)


def signal_the_last_rank(agent, batch, prediction):
    seen.append(None)
    if rank == count - 1 and len(seen) == 5:  # In the second iteration, which has minibatches 4 to 6.
        os.kill(os.getpid(), signal.SIGUSR1)
    return torch.zeros(())


votes = [ranks.all_agree(True), ranks.all_agree(rank != 1)]
with ranks.joined(torch.device("cpu")):
    with calls_of(torch.distributed, "all_reduce") as reductions:
        results = {"update": update_on_a_share_of_one_batch()}
    results |= {
        "votes": votes,
        "reductions": len(reductions),
        "graphed": update_on_a_share_of_one_batch(graphed=True),
        "contrary": update_on_a_share_of_one_batch(contrary=True),
    }
    sizes = {"num_envs": 8, "num_steps": 4, "total_timesteps": 96, "num_eval_envs": 2, "render_mode": "sensors"}
    config = configure(run_dir=str(folder), exp_name="run", env_kwargs={"max_episode_steps": 5}, **sizes)
    config = replace(config, anneal_lr=False, protocol_episodes=2)
    config = replace(config, eval_freq=3)
    with calls_of(TrainingState, "of_all_ranks") as gathers:
        result = train(config, extra_loss=watch)
    results["gathers"] = len(gathers)
    results |= {"weights": result.policy.agent.state_dict(), "actions": torch.cat(seen), "metrics": result.metrics}
    seen.clear()
    elsewhere = replace(config, run_dir=f"{folder} stopped", capture_video=False)
    with contextlib.suppress(KeyboardInterrupt):
        train(elsewhere, extra_loss=signal_the_last_rank)
    ranks.gather(None)  # The first has saved.
    stopped = Path(elsewhere.run_dir) / "run"
    results["saved"] = sorted(path.name for path in stopped.glob("ckpt_*.pt"))
    results["resumed"] = train(configure(resume=stopped), extra_loss=signal_the_last_rank).policy.agent.state_dict()
    torch.save(results, folder / f"rank{rank}.pt")
