"""Parts of methods, as a user would name them with --import_module."""

import torch

from manibench.baselines.networks.tuned import TunedStateAgent


class Contrary(TunedStateAgent):
    """It has the default agent's weights, and does the opposite."""

    def action_mean(self, inputs):
        return -super().action_mean(inputs)


def small_actions(agent, batch, prediction):
    return torch.square(prediction.mean).mean()
