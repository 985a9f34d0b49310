"""Small seeded PyTorch modules, and the batch-norm variants that libraries define."""

import torch
from torch import nn


def randomized(module, seed=0):
    """In eval mode, with weights and statistics that are neither defaults nor equal to each other."""
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in module.state_dict().items():
        if key.endswith("running_var") or (key.endswith("weight") and tensor.ndim == 1):
            tensor.uniform_(0.6, 1.4, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.2, generator=generator)
    return module.eval()


def small_net(norm=nn.BatchNorm2d):
    return randomized(
        nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            norm(4),
            nn.ReLU(inplace=True),
            nn.Conv2d(4, 6, 3),
            norm(6),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(24, 5),
        )
    )


def batch(count=2, shape=(3, 8, 8), seed=0):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))


class FrozenBatchNorm2d(nn.Module):
    """As in DETR: no base class, and epsilon is a local of `forward`."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        gain = self.weight.reshape(1, -1, 1, 1) * (self.running_var.reshape(1, -1, 1, 1) + 1e-3).rsqrt()
        return x * gain + (self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * gain)


class BatchNormAct2d(nn.BatchNorm2d):
    """As in timm: the module's output includes the activation."""

    def forward(self, x):
        return nn.functional.silu(super().forward(x), inplace=True)


class Wrapped(nn.Module):
    """A convolution, a batch norm and a second convolution, called as `function` says."""

    def __init__(self, function, **extra):
        super().__init__()
        self.conv, self.bn, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
        self.function = function
        for name, module in extra.items():
            self.add_module(name, module)
        randomized(self)

    def forward(self, x):
        return self.function(self, x)
