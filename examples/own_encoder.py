"""An encoder of your own: the first layers of a pretrained ResNet, frozen. It needs `pip install transformers`.

    python examples/own_encoder.py --env_id PushCube-v1
    manibench evaluate runs/NAME/final_ckpt.pt --import_module examples/own_encoder.py

As all its weights are frozen, it sees each image once. Give it a layer that learns, and every epoch runs it again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from manibench.baselines import AgentSpec, Method, parse_args, plain_errors, train
from manibench.envs import UsageError

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNetPoints(nn.Module):
    """For each camera and each channel of the first stage, where in the image that channel is strongest."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        from transformers import ResNetModel

        resnet = ResNetModel.from_pretrained(backbone).requires_grad_(False)
        self.layers = nn.Sequential(resnet.embedder, resnet.encoder.stages[0])

    def forward(self, images: Tensor) -> Tensor:
        """From floats [n, 3 x cameras, height, width], between 0 and 1, to [n, features]."""
        pictures = images.reshape(-1, 3, *images.shape[2:])
        mean, deviation = (pictures.new_tensor(each)[:, None, None] for each in (IMAGENET_MEAN, IMAGENET_DEVIATION))
        maps = self.layers((pictures - mean) / deviation)
        weights = maps.flatten(2).softmax(dim=2).view(maps.shape)
        y, x = (torch.linspace(-1, 1, size, device=maps.device) for size in maps.shape[2:])
        return torch.cat([weights.sum(dim=2) @ x, weights.sum(dim=3) @ y], dim=1).view(len(images), -1)


@dataclass(frozen=True)
class Pretrained(Method):
    backbone: str = "microsoft/resnet-18"
    """A ResNet's name on the Hugging Face Hub, or a folder that holds one."""

    def make_encoder(self, spec: AgentSpec) -> nn.Module:
        if spec.depth_channels:
            raise UsageError("This ResNet knows only colour, so leave out --include_depth.")
        return ResNetPoints(self.backbone)


if __name__ == "__main__":
    with plain_errors():
        train(parse_args("rgb", method=Pretrained), method=Pretrained)
