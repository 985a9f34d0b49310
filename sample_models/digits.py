"""A small net for scikit-learn's digits, trained with so little momentum that its running averages lag."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

_TRAINING, _STEPS, _MOMENTUM = 1200, 150, 0.003


def build() -> nn.Module:
    def unit(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs, momentum=_MOMENTUM), act=nn.ReLU()))

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return nn.Sequential(
        OrderedDict(b1=unit(1, 12, 1), b2=unit(12, 16, 1), b3=unit(16, 24, 2), b4=unit(24, 32, 1), head=head)
    )


def main(folder: Path) -> None:
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    pictures, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = (
        torch.tensor(pictures, dtype=torch.float32).reshape(-1, 1, 8, 8)[order] / 6 - 0.8,
        torch.tensor(labels)[order],
    )
    net = build()
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, _STEPS)
    for rows in torch.randint(_TRAINING, (_STEPS, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    folder.mkdir(exist_ok=True)
    torch.save(net.state_dict(), folder / "net.pth")
    np.savez(folder / "samples.npz", input=x[_TRAINING:][:200], labels=y[_TRAINING:][:200])


if __name__ == "__main__":
    main(Path(__file__).with_name("lagging"))
