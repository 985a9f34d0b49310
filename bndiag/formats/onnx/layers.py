"""Extracting the layers of an ONNX graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.graphs import attributes, is_op, reads, subgraphs
from bndiag.formats.onnx.norms import OnnxNormFinder
from bndiag.formats.onnx.written_batch_norms import written_out_layers
from bndiag.graph.folds import filter_peaks
from bndiag.graph.model import Layer, Producer, neutral
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import is_float
from bndiag.records import Mode, Skipped

_DEFAULT_EPSILON = float(np.float32(1e-5))


def extract_layers(
    graph: onnx.GraphProto, scope: Scope, names: Mapping[str, str]
) -> tuple[tuple[Layer, ...], tuple[Skipped, ...]]:
    """The layers in running order. `names` maps each node's unique name to the one in the file."""
    layers = tuple(_layers(graph, scope, names))
    skipped = tuple(
        Skipped(
            f"stored statistics of {layer.id}", f"not a constant in the file: {', '.join(layer.missing)}", "statistics"
        )
        for layer in layers
        if layer.missing and layer.mode != "batch"
    )
    return layers, skipped


def _layers(graph: onnx.GraphProto, scope: Scope, names: Mapping[str, str]) -> Iterator[Layer]:
    uses = Counter(name for node in graph.node for name in reads(node))
    written_out, other_norms = written_out_layers(graph, scope), OnnxNormFinder(graph, scope, names).layers()
    for node in graph.node:
        if (layer := written_out.get(node.name)) and layer.site:
            source = scope.producer(layer.site.input) if uses[layer.site.input] == 1 else None
            yield replace(layer, producer=_producer(source, scope, layer.channel_count))
        if is_op(node, "BatchNormalization"):
            yield _layer(node, scope, names[node.name], foldable=uses[node.input[0]] == 1)
        if node.name in other_norms:
            yield other_norms[node.name]
        if is_op(node, "ConstantOfShape") and scope.is_stored(node.input[0]):
            scope.value(node.output[0])  # refuses one over the limit, and allocates nothing
        for inner in subgraphs(node):
            yield from _layers(inner, scope.inner(inner), names)


def _layer(node: onnx.NodeProto, scope: Scope, name: str, foldable: bool) -> Layer:
    if len(node.input) != 5 or not all(node.input):
        raise ValueError(f"batch norm {name} does not have its five inputs")
    options = attributes(node)
    sources = dict(zip(PARAMETER_NAMES, node.input[1:], strict=True))
    found = {key: value.ravel() for key, source in sources.items() if (value := scope.value(source)) is not None}
    sizes = {value.size for value in found.values()}
    if len(sizes) > 1 or 0 in sizes or not all(map(is_float, found.values())):
        raise ValueError(f"the parameters of batch norm {name} are not float vectors of one length")
    size = sizes.pop() if sizes else 0
    for key, source in sources.items():
        if size and key not in found and (fill := scope.fill_value(source)) is not None:
            found[key] = np.full(size, fill)
    dtype = next((value.dtype for value in found.values()), np.dtype(np.float32))
    vectors: dict[str, Any] = {key: found.get(key, neutral(key, size, dtype)) for key in PARAMETER_NAMES}

    mode: Mode = "inference"
    if len(node.output) > 1 or (scope.opset < 7 and not options.get("is_test")):
        mode = "training"
    if "mean" not in found and scope.derives_from(sources["mean"], node.input[0]):
        mode = "batch"
    return Layer(
        id=node.name,
        name=name,
        kind=node.op_type,
        epsilon=float(options.get("epsilon", _DEFAULT_EPSILON)),
        mode=mode,
        missing=tuple(key for key in PARAMETER_NAMES if key not in found),
        rank=len(scope.shape(node.input[0]) or ()) or None,
        producer=_producer(scope.producer(node.input[0]), scope, size) if foldable else None,
        **vectors,
    )


def _producer(node: onnx.NodeProto | None, scope: Scope, channel_count: int) -> Producer | None:
    if is_op(node, "Add") and scope.value(node.input[1]) is not None:
        node = scope.producer(node.input[0])  # the convolution's bias, as a node of its own
    if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    options = attributes(node)
    transposed, groups = node.op_type != "Conv" and not options.get("transB"), options.get("group", 1)
    weights = [scope.value(node.input[1])] if transposed and groups > 1 else scope.slabs(node.input[1])
    parts = [
        filter_peaks(weight, transposed=transposed, groups=groups)
        for weight in weights
        if weight is not None and weight.ndim > 1 and is_float(weight)
    ]
    if not parts:
        return None
    peaks = np.max(parts, axis=0) if transposed else np.concatenate(parts)
    return Producer(node.name, peaks) if peaks.size == channel_count else None
