"""Stands in for a C++ port of healthy.onnx: python -m sample_models.cudnn_port INPUT.bin FOLDER

It reads raw floats and writes a raw file for each batch norm, channel-last and without a shape. It has
a planted fault: one layer is given cuDNN's saved "inverse variance" where inference wants the variance.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sample_models.densenet import build

FAULTY_LAYER = "block3.unit2.norm2"


@torch.no_grad()
def main(inputs: Path, folder: Path) -> None:
    state, net, written = torch.load(Path(__file__).with_name("healthy.pth")), build().eval(), list[Tensor]()
    state[f"{FAULTY_LAYER}.running_var"].add_(1e-5).rsqrt_()
    net.load_state_dict(state)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(lambda _, __, y: written.append(y.permute(0, 2, 3, 1).clone()))
    logits = net(torch.from_numpy(np.fromfile(inputs, np.float32)).reshape(-1, 3, 16, 16))
    folder.mkdir(exist_ok=True)
    for index, tensor in enumerate([*written, logits]):
        tensor.numpy().tofile(folder / f"out{index}.bin")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
