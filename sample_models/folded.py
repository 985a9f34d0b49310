"""Writes the healthy sample as torch exports it, with its batch norms folded, and one epsilon wrong."""

import sys
import warnings
from pathlib import Path

import torch

from sample_models.densenet import build

if __name__ == "__main__":
    net = build().eval()
    net.load_state_dict(torch.load(Path(__file__).with_name("healthy.pth"), weights_only=True))
    net.get_submodule("block1.unit3.norm2").eps = 1e-3  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):  # the older exporter needs no further package
        torch.onnx.export(net, (torch.zeros(1, 3, 16, 16),), sys.argv[1], dynamo=False)
