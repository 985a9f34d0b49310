"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators import activations
from bndiag.runtimes.onnx.operators.registry import operator

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
Cell = Callable[[int, Tensor, State, list[Activation]], State]
"""From the direction, the projected input, the state and that direction's activations to the next state."""

# The function, and which of `activation_alpha` and `activation_beta` it draws from.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "sigmoid": (torch.sigmoid, ()),
    "tanh": (torch.tanh, ()),
    "relu": (torch.relu, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (torch.nn.functional.softsign, ()),
    "elu": (activations.elu, ("alpha",)),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
}


def _unroll(
    cell: Cell,
    defaults: Sequence[str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    hidden: int,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    """All hidden states, then each part of the last state. The keywords are the shared attributes."""
    if layout:
        x, initial = x.transpose(0, 1), [None if tensor is None else tensor.transpose(0, 1) for tensor in initial]
    pools = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
    functions = [_activation(name, pools) for name in activations or list(defaults) * len(weight)]
    times, batch = x.shape[:2]
    lengths = torch.full((batch,), times, device=x.device) if lengths is None else lengths
    outputs, finals = [], []
    for side in range(len(weight)):
        own = functions[side * len(defaults) :]
        if clip is not None:  # the last activation of an LSTM acts on the cell, which is not clipped
            own[:2] = [partial(_clipped, function, clip) for function in own[:2]]
        projected = x @ weight[side].T + (0 if bias is None else bias[side, : weight.shape[1]])
        state = tuple(x.new_zeros(batch, hidden) if tensor is None else tensor[side] for tensor in initial)
        history = {}
        for time in reversed(range(times)) if side or direction == "reverse" else range(times):
            running, following = (time < lengths)[:, None], cell(side, projected[time], state, own)
            state = tuple(torch.where(running, new, old) for new, old in zip(following, state, strict=True))
            history[time] = torch.where(running, state[0], 0)
        outputs.append(torch.stack([history[time] for time in range(times)]))
        finals.append(state)
    y, last = torch.stack(outputs, 1), [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return (y.permute(2, 0, 1, 3), *(tensor.transpose(0, 1) for tensor in last)) if layout else (y, *last)


def _activation(name: str, pools: dict[str, list[float]]) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name} is not covered")
    function, takes = _ACTIVATIONS[name.lower()]
    return partial(function, **{key: pools[key].pop(0) for key in takes if pools[key]})


def _clipped(function: Activation, limit: float, x: Tensor) -> Tensor:
    return function(x.clamp(-limit, limit))


def _recurrent_bias(bias: Tensor | None, recurrence: Tensor) -> Tensor:
    return recurrence.new_zeros(recurrence.shape[:2]) if bias is None else bias[:, recurrence.shape[1] :]


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **shared: Any,
) -> tuple[Tensor, ...]:
    extra = _recurrent_bias(bias, recurrence)

    def cell(side: int, projected: Tensor, state: State, functions: list[Activation]) -> State:
        return (functions[0](projected + state[0] @ recurrence[side].T + extra[side]),)

    return _unroll(cell, ["Tanh"], x, weight, bias, lengths, [initial_h], recurrence.shape[2], **shared)


@operator("GRU", since=7)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> tuple[Tensor, ...]:
    extra, hidden = _recurrent_bias(bias, recurrence), recurrence.shape[2]

    def cell(side: int, projected: Tensor, state: State, functions: list[Activation]) -> State:
        (h,), (gate, candidate, *_) = state, functions
        x_update, x_reset, x_new = projected.chunk(3, -1)
        h_update, h_reset, h_new = (h @ recurrence[side].T + extra[side]).chunk(3, -1)
        update, reset = gate(x_update + h_update), gate(x_reset + h_reset)
        if linear_before_reset:
            h_new = reset * h_new
        else:
            h_new = (reset * h) @ recurrence[side, 2 * hidden :].T + extra[side, 2 * hidden :]
        return ((1 - update) * candidate(x_new + h_new) + update * h,)

    return _unroll(cell, ["Sigmoid", "Tanh"], x, weight, bias, lengths, [initial_h], hidden, **shared)


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> tuple[Tensor, ...]:
    extra, hidden = _recurrent_bias(bias, recurrence), recurrence.shape[2]
    peeps = x.new_zeros(len(weight), 3 * hidden) if peepholes is None else peepholes

    def cell(side: int, projected: Tensor, state: State, functions: list[Activation]) -> State:
        (h, c), (gate, candidate, emit, *_) = state, functions
        to_input, to_output, to_forget, to_cell = (projected + h @ recurrence[side].T + extra[side]).chunk(4, -1)
        peep_input, peep_output, peep_forget = peeps[side].chunk(3)
        admitted = gate(to_input + peep_input * c)
        kept = 1 - admitted if input_forget else gate(to_forget + peep_forget * c)
        c = kept * c + admitted * candidate(to_cell)
        return gate(to_output + peep_output * c) * emit(c), c

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return _unroll(cell, defaults, x, weight, bias, lengths, [initial_h, initial_c], hidden, **shared)
