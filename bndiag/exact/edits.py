"""Changes to a model that are tried in its exact run, to see whether they reproduce the other side."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bndiag.graph.model import Layer
from bndiag.layers.batch_norm import BATCH_NORM
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import Parameters
from bndiag.runtimes import batch_norm
from bndiag.runtimes.devices import send
from bndiag.runtimes.onnx.operators.registry import along


@dataclass(frozen=True, eq=False)
class LayerEdit:
    """A layer computes with these parameters, or if `training` with its batch's statistics."""

    parameters: Parameters
    training: bool = False
    norm: Norm = BATCH_NORM

    @classmethod
    def of(cls, layer: Layer) -> "LayerEdit":
        """The edit that changes nothing."""
        return cls(layer.computed, layer.mode != "inference", layer.norm)

    def vectors(self, like: Tensor) -> Tensor:
        """The scale, bias, mean and variance, stacked."""
        return send(np.stack(batch_norm.vectors_of(self.parameters)), like.device).to(like.dtype)

    def apply(self, x: Tensor) -> Tensor:
        scale, bias, mean, variance = self.vectors(x)
        if self.training:
            return self.norm.exact(x, scale, bias, self.parameters.epsilon)
        data = self.norm.channels(x, len(scale))
        return batch_norm.centred(data, scale, bias, mean, variance, self.parameters.epsilon).reshape(x.shape)


@dataclass(frozen=True, eq=False)
class AffineEdit:
    """A layer's or step's output gets a gain and a shift along `axis`."""

    gain: Tensor
    shift: Tensor
    axis: int = 1

    def apply(self, y: Tensor) -> Tensor:
        return torch.addcmul(along(self.shift, self.axis, y.ndim), y, along(self.gain, self.axis, y.ndim))


Edits = Mapping[str, LayerEdit | AffineEdit]
"""The keys are parts: a layer's id or a step's name."""
