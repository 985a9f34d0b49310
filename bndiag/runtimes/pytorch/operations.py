"""Recorded PyTorch operators, and running one again: as it ran, or in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bndiag.errors import StepFailed, summarize
from bndiag.graph.steps import Role
from bndiag.runtimes import batch_norm, float64_convolution
from bndiag.runtimes.devices import round_to_tf32
from bndiag.runtimes.program import widen

_VIEWS = (
    *("alias", "detach", "clone", "_to_copy"),
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "permute", "transpose", "t"),
)
NORM_KERNELS = ("native_layer_norm", "native_group_norm", "_fused_rms_norm")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(NORM_KERNELS, "norm"),
    "sigmoid": "sigmoid",
    "cat": "join",
    "_softmax": "softmax",
    **dict.fromkeys(("convolution", "_convolution"), "convolution"),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), "matrix product"),
    **dict.fromkeys(_VIEWS, "view"),
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "sign"), "rounding"),
    **dict.fromkeys(("topk", "sort", "argmax", "argmin", "max", "min", "torchvision::nms"), "ranking"),
}
_PRODUCT_OPERANDS = {"convolution": 0, "_convolution": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def is_batch_norm(op: str) -> bool:
    """aten has several such operators. Others come with their namespace, as in "quantized::batch_norm"."""
    return "batch_norm" in op and "::" not in op


def role_of(op: str) -> Role:
    if is_batch_norm(op):
        return "batch norm"
    return _ROLES.get(op.rstrip("_"), "other")


def is_fake_quantizer(op: str) -> bool:
    return "fake_quant" in op or op == "_fused_moving_avg_obs_fq_helper"


def only_first_result(op: str) -> bool:
    """The other results of these operators only serve their own backward pass."""
    return role_of(op) in ("batch norm", "norm") or "scaled_dot_product" in op or is_fake_quantizer(op)


def with_tf32_operands(op: str, args: Sequence[Any]) -> Sequence[Any]:
    first = _PRODUCT_OPERANDS.get(op)
    if first is None:
        return args
    return [round_to_tf32(argument) if index in (first, first + 1) else argument for index, argument in enumerate(args)]


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments under the names that its schema gives them."""
    return dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs


@dataclass(frozen=True)
class TensorName:
    """Stands for a tensor among an operator's arguments, by the name of its value."""

    name: str


@dataclass(frozen=True)
class Operation:
    """One call. Its outputs are the tensors that it returned, then any others that it wrote to."""

    op: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    scope: str = ""
    source: str | None = None

    @property
    def named(self) -> dict[str, Any]:
        return by_name(self.function, self.args, self.kwargs)

    def replay(self, inputs: Sequence[Tensor], *, simulate_tf32: bool = False) -> list[Tensor]:
        """Runs the operator on copies of the inputs that it would write to."""
        values = {
            name: value.clone() if name in self.written else value
            for name, value in zip(self.inputs, inputs, strict=True)
        }
        args, kwargs = tree_map(lambda x: values[x.name] if isinstance(x, TensorName) else x, (self.args, self.kwargs))
        function = _LAYOUT_FREE.get(self.op, self.function)
        results = tensors_in(function(*(with_tf32_operands(self.op, args) if simulate_tf32 else args), **kwargs))
        results += [values[name] for name in self.written if not any(values[name] is result for result in results)]
        return results[: len(self.outputs)]

    def exact(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if is_fake_quantizer(self.op):
            return [inputs[0]]
        wide = Operation(self.op, *self._in_float64(), self.inputs, self.outputs, self.written)
        enabled = torch.backends.cudnn.enabled
        try:
            # cuDNN's recurrent layers have no backward pass in eval mode.
            torch.backends.cudnn.enabled = enabled and self.op not in RECURRENT
            return [widen(tensor) for tensor in wide.replay(inputs)]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise StepFailed(f"{self.op} does not run in float64: {summarize(error, 160)}") from error
        finally:
            torch.backends.cudnn.enabled = enabled

    def _in_float64(self) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
        if "upsample_nearest" in self.op:
            return partial(_exact_nearest, self.function), self.args, self.kwargs
        if is_batch_norm(self.op):
            return _exact_batch_norm, (), batch_norm_arguments(self)
        if self.op == "convolution":
            return _exact_convolution, self.args, self.kwargs
        if "scaled_dot_product" in self.op:
            return _exact_attention, (), self.named
        if self.op in ("_softmax", "_log_softmax"):
            return self.function, (*self.args[:2], False), {}  # nothing is half any more

        def wide_type(x: object) -> object:
            if not isinstance(x, torch.dtype):
                return x
            return torch.float64 if x.is_floating_point else torch.complex128 if x.is_complex else x

        return self.function, tree_map(wide_type, self.args), tree_map(wide_type, self.kwargs)


RECURRENT = {"lstm": torch.lstm, "gru": torch.gru, "rnn_tanh": torch.rnn_tanh, "rnn_relu": torch.rnn_relu}
"""Recorded whole, since the fused kernels that they dispatch to have no float64 form."""

# A repeat may get its inputs in another memory layout, and errors flow through a detach.
_LAYOUT_FREE: dict[str, Callable[..., Any]] = {
    "view": lambda x, shape: x.view(shape) if isinstance(shape, torch.dtype) else x.reshape(shape),
    "_unsafe_view": torch.reshape,
    "detach": lambda x: x,
    "detach_": lambda x: x,
}


def batch_norm_arguments(operation: Operation) -> dict[str, Any]:
    """The arguments of any of aten's batch norms, under one set of names."""
    named = operation.named
    return {
        "x": named["input"],
        "scale": named.get("weight"),
        "bias": named.get("bias"),
        "mean": named.get("running_mean"),
        "variance": named.get("running_var"),
        "epsilon": named.get("eps", named.get("epsilon")),
        "training": named.get("training", "with_update" in operation.op),
    }


def _exact_batch_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float, training: bool
) -> Tensor:
    if training:
        mean, variance = batch_norm.batch_moments(x)
    scale, bias = (torch.ones_like(mean) if scale is None else scale, torch.zeros_like(mean) if bias is None else bias)
    return batch_norm.centred(x, scale, bias, mean, variance, epsilon)


def _exact_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    strides, pads, dilations, transposed, _, groups = options
    y = None if transposed else float64_convolution.convolve(x, weight, bias, strides, pads, dilations, groups)
    return torch.convolution(x, weight, bias, *options) if y is None else y


def _exact_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    mask = options.get("attn_mask", options.get("attn_bias"))
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        is_causal=options.get("is_causal", False),
        scale=options.get("scale"),
        enable_gqa=query.ndim > 2 and key.shape[-3] != query.shape[-3],
    )


def _exact_nearest(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Picks the same neighbours as the actual run, which float64 coordinates would not always do."""
    positions = torch.arange(x[0, 0].numel(), dtype=torch.float32, device=x.device).reshape(1, 1, *x.shape[2:])
    return x.flatten(2)[:, :, function(positions, *args, **kwargs)[0, 0].long()]
