"""Run by torchrun, or alone as the reference: `two_ranks.py FOLDER [die]`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from manibench.baselines import AgentSpec, configure, default_agent, ranks, train
from manibench.baselines.algorithms.ppo.objective import log_probability
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.algorithms.ppo.update import Learner
from manibench.baselines.evaluation.totals import EpisodeTotals

folder, dies = Path(sys.argv[1]), sys.argv[2:] == ["die"]
rank, count = ranks.index(), ranks.count()


def update_on_a_share_of_one_batch():
    torch.manual_seed(0)
    agent = default_agent(AgentSpec("tuned", 2, 5))
    columns = torch.randn(3, 8, 9) + torch.arange(8.0)[:, None] / 4  # The ranks' statistics differ.
    states, actions, values, advantages = columns.chunk(count, dim=1)[rank].split([5, 2, 1, 1], dim=2)
    with torch.no_grad():
        states = torch.stack([agent.prepare({"state": step}, True)["state"] for step in states])
        old = log_probability(actions.flatten(0, 1), agent.actor_mean(states).flatten(0, 1), agent.actor_logstd)
    rollout = Rollout(
        {"state": states}, actions, old.view(3, -1), values[..., 0], None, None, None, EpisodeTotals(), {}
    )
    config = configure(num_envs=8, num_steps=3, num_minibatches=1, update_epochs=30, target_kl=0.05)
    learner = Learner(agent, config, torch.Generator())
    learner.update(rollout, advantages[..., 0])
    return agent.state_dict() | {"steps": learner.optimizer.state["actor_logstd"]["step"]}


seen = []


def watch(agent, batch, prediction):
    if dies and rank == 1:
        os._exit(7)
    seen.append(batch.actions)
    return torch.zeros(())


with ranks.joined(torch.device("cpu")):
    results = {"update": update_on_a_share_of_one_batch()}
    sizes = {"num_envs": 8, "num_steps": 4, "total_timesteps": 96, "num_eval_envs": 2, "render_mode": "sensors"}
    config = configure(run_dir=str(folder), exp_name="run", env_kwargs={"max_episode_steps": 5}, **sizes)
    config = replace(config, anneal_lr=False, protocol_episodes=2)
    result = train(config, extra_loss=watch)
    results |= {"weights": result.policy.agent.state_dict(), "actions": torch.cat(seen), "metrics": result.metrics}
    stopped = train(replace(config, run_dir=f"{folder} stopped", total_timesteps=32, capture_video=False))
    results["resumed"] = train(configure(resume=stopped.folder, total_timesteps=96)).policy.agent.state_dict()
    torch.save(results, folder / f"rank{rank}.pt")
