"""A small decoder whose source can be given the mistakes that people make."""

import warnings

import numpy as np
import torch
from torch import nn

from tests.graphs import run_onnx

WIDTH, HEADS, TOKENS = 24, 3, 40


class Block(nn.Module):
    def __init__(self, mistake, fused):
        super().__init__()
        self.mistake, self.fused = mistake, fused
        self.norm, self.norm2, self.out = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gate, self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def fuse(self):
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.qkv.load_state_dict(
            {key: torch.cat([getattr(each, key) for each in (self.q, self.k, self.v)]) for key in ("weight", "bias")}
        )
        del self.q, self.k, self.v

    def forward(self, x, mask):
        y = x if self.mistake == "norm after" else self.norm(x)
        parts = self.qkv(y).chunk(3, -1) if self.fused else (self.q(y), self.k(y), self.v(y))
        q, k, v = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in parts)
        scores = q @ k.transpose(2, 3)
        if self.mistake != "no scale":
            scores = scores / (WIDTH if self.mistake == "other scale" else WIDTH // HEADS) ** 0.5
        if self.mistake != "no mask":
            scores = scores.masked_fill(mask[:, None, None] == 0, -1e4)
        y = self.out((scores.softmax(3) @ v).transpose(1, 2).flatten(2))
        x = y if self.mistake == "no residual" else x + y
        x = self.norm(x) if self.mistake == "norm after" else x
        y = self.norm2(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


class Decoder(nn.Module):
    """The `mistake` is in its second block, or in all with `everywhere`. Its head is tied to its embedding."""

    def __init__(self, mistake="", fused=False, everywhere=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        self.blocks = nn.ModuleList(Block(mistake * (everywhere or place == 1), fused) for place in range(3))
        self.order = {"skipped": [0, 2], "repeated": [0, 1, 1, 2]}.get(mistake, [0, 1, 2])
        with torch.no_grad():
            for name, parameter in self.blocks.named_parameters():
                parameter.normal_(1 if "norm" in name and "weight" in name else 0, 0.2)
        self.head.weight = self.embed.weight
        for block in self.blocks if fused else ():
            block.fuse()
        self.eval()

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        for place in self.order:
            x = self.blocks[place](x, mask)
        return self.head(x)


def sentences(count=2, length=7, seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < np.linspace(length, length - 3, count)[:, None]
    return {"tokens": random.integers(TOKENS, size=(count, length)), "mask": mask.astype(np.int64)}


def exported(net, path, dynamo=False, names=("tokens", "mask")):
    """With open sizes. The older exporter is the quicker one."""
    args, axes = tuple(map(torch.from_numpy, sentences().values())), {0: "batch", 1: "length"}
    options = {"dynamic_shapes": (axes, axes)} if dynamo else {"dynamic_axes": dict.fromkeys(names, axes)}
    options |= {} if dynamo else {"opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, args, path, input_names=list(names), dynamo=dynamo, verbose=False, **options)
    return path


@torch.no_grad()
def unseen_drift(path, net):
    """By onnxruntime and torch, at another size than any that bndiag was given."""
    x = sentences(5, 11, seed=9)
    expected = net(*map(torch.from_numpy, x.values())).numpy()
    return np.linalg.norm(run_onnx(path, x)[0] - expected) / np.linalg.norm(expected)
