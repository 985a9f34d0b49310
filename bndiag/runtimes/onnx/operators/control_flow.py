"""Branches, loops, and the sequences that exporters use for Python lists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.operators.registry import Context, Ints, as_list, operator

Graph = Callable[..., tuple[Any, ...]]
MAX_ITERATIONS = 100_000


@operator("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Any, ...]:
    return then_branch() if condition else else_branch()


@operator("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *carried: Any, body: Graph, context: Context
) -> tuple[Any, ...]:
    going = torch.tensor(True, device=context.device) if condition is None else condition
    rows: list[list[Tensor]] = []
    while (condition is None or going) and (limit is None or len(rows) < int(limit)):
        if len(rows) == MAX_ITERATIONS:
            raise Unsupported(f"it runs more than {MAX_ITERATIONS:,} times")
        going, *results = body(torch.tensor(len(rows), device=context.device), going, *carried)
        carried = tuple(results[: len(carried)])
        rows.append(results[len(carried) :])
    return *carried, *(torch.stack(column) for column in zip(*rows, strict=True))


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    def option(values: Ints, index: int) -> int:
        return values[index] if values else 0

    state, rows = inputs[:-num_scan_inputs], []
    streams = [
        tensor.unbind(option(scan_input_axes, index))[:: -1 if option(scan_input_directions, index) else 1]
        for index, tensor in enumerate(inputs[-num_scan_inputs:])
    ]
    for elements in zip(*streams, strict=True):
        results = body(*state, *elements)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacked = (
        torch.stack(column[:: -1 if option(scan_output_directions, index) else 1], option(scan_output_axes, index))
        for index, column in enumerate(zip(*rows, strict=True))
    )
    return *state, *stacked


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 0) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@operator("SequenceInsert")
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(sequence) if position is None else int(position)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[int(position)]


@operator("SequenceLength")
def sequence_length(sequence: list[Tensor], *, context: Context) -> Tensor:
    return torch.tensor(len(sequence), device=context.device)


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if sizes is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(as_list(sizes) if sizes.ndim else int(sizes), axis))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)
