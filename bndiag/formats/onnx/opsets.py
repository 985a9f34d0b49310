"""Raising a model's opset."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bndiag.errors import BndiagError, summarize
from bndiag.formats.onnx.building import Builder, drop_unused
from bndiag.formats.onnx.constants import Scope, scoped_nodes
from bndiag.formats.onnx.file import OnnxSource, name_nodes
from bndiag.formats.onnx.graphs import attributes, declared_shape, is_op

_SCALE_PER_CHANNEL_SINCE = 21
"""Before it, GroupNormalization has a scale and a bias for each group. onnx's converter leaves them so."""


def raised(source: OnnxSource, opset: int) -> OnnxSource:
    """The converter does not always keep what a node computes, so the caller must compare the two."""
    try:
        proto = onnx.version_converter.convert_version(source.proto, opset)
        name_nodes(proto.graph)
        result = replace(source, proto=proto, opset=opset, is_derived=True)
        if source.opset < _SCALE_PER_CHANNEL_SINCE <= opset:
            _spread_over_channels(result)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise cannot_raise(source, opset, summarize(error, 120)) from error
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True))
    return result


def cannot_raise(source: OnnxSource, opset: int, reason: str) -> BndiagError:
    return BndiagError(f"{source.path}: cannot be converted to opset {opset} ({reason}); export it with that opset")


def _spread_over_channels(source: OnnxSource) -> None:
    graph, builder = source.proto.graph, Builder(source)
    for node, scope in list(scoped_nodes(graph, Scope(graph, source.opset, source.folder))):
        if not is_op(node, "GroupNormalization"):
            continue
        declared, groups = scope.declared(node.input[0]), attributes(node)["num_groups"]
        channels = (*((declared and declared_shape(declared)) or ()), None, None)[1]
        for place in (1, 2):
            if (vector := scope.value(node.input[place])) is None or channels is None:
                raise RuntimeError(f"the channels or the parameters of {node.name} are not in the file")
            if vector.size == groups:
                node.input[place] = builder.value(f"{node.input[place]}_per_channel")
                spread = np.repeat(vector, channels // vector.size)
                graph.initializer.append(numpy_helper.from_array(spread, node.input[place]))
    drop_unused(graph)
