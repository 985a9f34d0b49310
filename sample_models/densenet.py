"""A small DenseNet with 45 batch norms, for 16x16 colour images."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

GROWTH, BOTTLENECK, LAYERS_PER_BLOCK, BLOCKS = 4, 8, 7, 3


class DenseLayer(nn.Module):
    def __init__(self, channels: int, epsilon: float) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(channels, epsilon)
        self.conv1 = nn.Conv2d(channels, BOTTLENECK, 1)
        self.norm2 = nn.BatchNorm2d(BOTTLENECK, epsilon)
        self.conv2 = nn.Conv2d(BOTTLENECK, GROWTH, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.conv1(self.norm1(x).relu())
        return torch.cat([x, self.conv2(self.norm2(narrow).relu())], 1)


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def build(epsilon: float = 1e-5) -> nn.Sequential:
    channels = 8
    parts: dict[str, nn.Module] = {"stem": nn.Conv2d(3, channels, 3, padding=1)}
    for block in range(1, BLOCKS + 1):
        layers = {f"unit{n + 1}": DenseLayer(channels + n * GROWTH, epsilon) for n in range(LAYERS_PER_BLOCK)}
        parts[f"block{block}"] = _named(**layers)
        channels += LAYERS_PER_BLOCK * GROWTH
        if block < BLOCKS:
            parts[f"down{block}"] = _named(
                norm=nn.BatchNorm2d(channels, epsilon),
                relu=nn.ReLU(),
                conv=nn.Conv2d(channels, channels // 2, 1),
                pool=nn.AvgPool2d(2),
            )
            channels //= 2
    parts["head"] = _named(
        norm=nn.BatchNorm2d(channels, epsilon),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        linear=nn.Linear(channels, 10),
    )
    return _named(**parts)
