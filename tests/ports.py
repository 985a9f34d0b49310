"""Random nets, and another implementation of them in which a fault can be planted.

The other side computes its batch norms with the formulas below, in float32, and shares no code with bndiag.
"""

import copy

import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, groups, residual):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)
        self.bn, self.act, self.residual = nn.BatchNorm2d(outputs, momentum=1.0), nn.ReLU(), residual

    def forward(self, x):
        y = self.bn(self.conv(x))
        return self.act(y + x if self.residual else y)


def random_net(seed, depth=5):
    """With calibrated statistics, and filters of such unequal sizes that epsilon matters."""
    torch.manual_seed(seed)
    random, blocks, channels = np.random.default_rng(seed), [], 3
    for index in range(depth):
        kind = random.choice(["plain", "residual", "depthwise"]) if index else "plain"
        outputs = int(random.choice([8, 12])) if kind == "plain" else channels
        blocks.append(Block(channels, outputs, channels if kind == "depthwise" else 1, kind == "residual"))
        channels = outputs
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 10))
    with torch.no_grad():
        for block in blocks:
            sizes = torch.logspace(-1.3, 0.4, block.bn.num_features)[torch.randperm(block.bn.num_features)]
            block.conv.weight *= sizes[:, None, None, None]
            block.conv.bias *= sizes
            block.bn.weight.uniform_(0.6, 1.4)
            block.bn.bias.normal_(0.1, 0.3)
        net(torch.randn(32, 3, 8, 8))
    return net.eval()


def sample_inputs(seed, count=2):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed + 99))


def usual(x, scale, bias, mean, variance, epsilon=1e-5):
    return (x - mean) / (variance + epsilon).sqrt() * scale + bias


def batch_moments(x):
    return x.mean((0, 2, 3), keepdim=True), x.var((0, 2, 3), correction=0, keepdim=True)


# What the other side computes, then the rule, the cause and the fitted epsilon to expect.
FORMULAS = {
    "epsilon": (lambda x, *p: usual(x, *p, 1e-3), "epsilon-mismatch", "epsilon", 1e-3),
    "odd epsilon": (lambda x, *p: usual(x, *p, 3.7e-4), "epsilon-mismatch", "epsilon", 3.7e-4),
    "no epsilon": (lambda x, *p: usual(x, *p, 0), "epsilon-mismatch", "epsilon", 0),
    "outside": (lambda x, s, b, m, v: (x - m) / (v.sqrt() + 1e-3) * s + b, "epsilon-formula", "outside-root", 1e-3),
    "clamp": (lambda x, s, b, m, v: usual(x, s, b, m, v.clamp(min=2e-2), 0), "epsilon-formula", "clamped", 2e-2),
    "scale ignored": (lambda x, s, b, m, v: usual(x, 1, b, m, v), "parameter-mismatch", "scale-ignored", None),
    "biased": (lambda x, s, b, m, v: usual(x, s, b, m, v * 127 / 128), "parameter-mismatch", "biased-variance", None),
    "batch": (lambda x, s, b, m, v: usual(x, s, b, *batch_moments(x)), "batch-statistics", "other-side-training", None),
}


def swap(bn):
    bn.weight, bn.bias = bn.bias, bn.weight


# What a faulty port did to a layer, then the rule and the cause to expect.
DAMAGE = {
    "swapped": (swap, "parameter-mismatch", "swapped"),
    "sums": (
        lambda bn: (bn.running_mean.mul_(999.98), bn.running_var.mul_(999.98)),
        "parameter-mismatch",
        "sums-not-divided",
    ),
    "std": (lambda bn: bn.running_var.sqrt_(), "parameter-mismatch", "std-as-variance"),
    "inverse std": (lambda bn: bn.running_var.add_(1e-5).rsqrt_(), "parameter-mismatch", "inverse-std-as-variance"),
    "training": (lambda bn: bn.train(), "batch-statistics", "model-training"),
}


def damaged(net, damage, *indices):
    port = copy.deepcopy(net)
    for index in indices:
        damage(port[index].bn)
    return port


KEPT = {"all": (nn.Conv2d, nn.BatchNorm2d, nn.ReLU), "norms": (nn.BatchNorm2d,), "relus": (nn.ReLU,), "ends": ()}


@torch.no_grad()
def other_side(net, x, formulas=None, kept="all", channels_last=True, convolve=None):
    """A dump under names that say nothing. `formulas` goes by block, and `convolve` replaces every convolution."""
    net, arrays = copy.deepcopy(net), {}

    def save(name, tensor):
        arrays[name] = (
            (tensor.permute(0, 2, 3, 1) if channels_last and tensor.ndim == 4 else tensor).float().numpy().copy()
        )

    def formula_of(index):
        def forward(x):
            bn = net[index].bn
            vectors = (each[:, None, None] for each in (bn.weight, bn.bias, bn.running_mean, bn.running_var))
            return (formulas or {}).get(index, usual)(x, *vectors)

        return forward

    for index, block in enumerate(net):
        if isinstance(block, Block):
            block.bn.forward = formula_of(index)
            if convolve:
                block.conv.forward = lambda x, conv=block.conv: convolve(conv, x)
    for module in net.modules():
        if isinstance(module, KEPT[kept]):
            module.register_forward_hook(lambda _, __, y: save(f"t{len(arrays)}", y))
    save("input", x)
    save("result", net(x))
    return arrays


def export(net, path, fold=False):
    torch.onnx.export(
        net, (sample_inputs(0),), path, dynamo=False, do_constant_folding=fold, input_names=["x"], output_names=["y"],
        dynamic_axes={"x": {0: "batch"}},
    )  # fmt: skip
    return path
