"""Reading an ONNX file into a graph that the rest of bndiag can rely on."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bndiag.errors import BndiagError, summarize
from bndiag.formats.onnx.constants import Scope, tensor_array
from bndiag.formats.onnx.external_data import (
    check_tensors,
    data_ends,
    is_in_several_stores,
    parse_model,
    save,
    take_in_weights,
)
from bndiag.formats.onnx.graphs import (
    STANDARD_DOMAINS,
    all_nodes,
    all_parts,
    all_tensors,
    attributes,
    copy_of,
    declared_shape,
    fed_inputs,
    is_op,
    names_in,
    node_name,
    reads,
    set_nodes,
)
from bndiag.formats.onnx.layers import extract_layers
from bndiag.formats.onnx.provenance import origin_of
from bndiag.formats.onnx.quantized import is_quantized
from bndiag.formats.sniff import damaged
from bndiag.graph.model import InputSpec, Model
from bndiag.numerics.formats import BF16, FP16, FP32, FP64, Array, FloatFormat
from bndiag.support.wording import UniqueNames

_FLOAT_TYPES: dict[int, FloatFormat] = {
    onnx.TensorProto.FLOAT: FP32,
    onnx.TensorProto.DOUBLE: FP64,
    onnx.TensorProto.FLOAT16: FP16,
    onnx.TensorProto.BFLOAT16: BF16,
}


@dataclass(frozen=True, eq=False)
class OnnxSource:
    """A graph in running order, with its functions inlined and every node uniquely named.

    Large weights stay on disk as external data: in the model's own file, or in others beside it.
    `crashes_onnxruntime` says that only this graph may be given to it, and not the file. One that
    `is_derived` was made in memory from the file's, whose external data it still uses.
    """

    proto: onnx.ModelProto
    path: Path
    opset: int
    crashes_onnxruntime: bool = False
    is_derived: bool = False
    saved_locations: frozenset[str] = frozenset()
    """The external files that the model names as it was saved, before its functions were inlined."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def runs_as_file(self) -> bool:
        """Whether onnxruntime may be given the file in place of this graph."""
        return not (self.crashes_onnxruntime or self.is_derived or is_in_several_stores(self.path, self.data_files()))

    def data_files(self) -> set[Path]:
        return {self.folder / location for location in self.saved_locations.union(data_ends(self.proto))}

    def scope(self) -> Scope:
        return Scope(self.proto.graph, self.opset, self.folder)

    def save(self, path: Path, all_outside: bool) -> list[Path]:
        """Without `all_outside`, all the weights go into the model's own file."""
        proto = copy_of(self.proto)
        if not all_outside:
            take_in_weights(proto, self.folder)
        return save(proto, self.folder, path, all_outside)

    def floats(self) -> Iterator[tuple[str, Array]]:
        for tensor in all_tensors(self.proto.graph):
            if math.prod(tensor.dims) > 1 and tensor.data_type in _FLOAT_TYPES:
                yield tensor.name, tensor_array(tensor, self.folder)


def load_onnx(path: Path) -> Model:
    try:
        proto = parse_model(path)
    except DecodeError:
        raise damaged(path, "it does not parse as ONNX, or nests graphs over 30 deep") from None
    opset = next((entry.version for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS), None)
    if not proto.graph.node or not proto.opset_import:
        raise damaged(path, "it holds no ONNX graph with nodes and an opset")
    try:
        _check_text(proto.graph)
        check_tensors(proto, path)
        locations = frozenset(data_ends(proto))
        if proto.functions:
            proto = inline_functions(proto)
        sort_nodes(proto.graph)
        names = name_nodes(proto.graph)
        unsafe = _settle_optional_outputs(proto.graph)
        opset = opset or onnx.defs.onnx_opset_version()
        return model_of(OnnxSource(proto, path, opset, unsafe, saved_locations=locations), names)
    except (ValueError, TypeError, LookupError, RuntimeError, onnx.checker.ValidationError) as error:
        raise damaged(path, summarize(error)) from error


def model_of(source: OnnxSource, names: Mapping[str, str] | None = None) -> Model:
    """`names` maps each node's unique name to the one in the file. By default the two are the same."""
    graph = source.proto.graph
    names = names or {node.name: node.name for node in all_nodes(graph)}
    layers, skipped = extract_layers(graph, source.scope(), names)
    return Model(
        str(source.path),
        "onnx",
        layers,
        _stored_format(graph),
        source,
        _inputs(source),
        skipped=skipped,
        weights=source.floats,
        origin=origin_of(source.proto),
        is_quantized=is_quantized(graph),
    )


def _check_text(graph: onnx.GraphProto) -> None:
    """protobuf hands over as bytes what is not UTF-8."""
    for node in all_nodes(graph):
        words = (node.op_type, node.domain, *node.input, *node.output, *names_in(node.attribute))
        if any(isinstance(word, bytes) for word in words):
            raise ValueError("an operator, attribute or tensor has a name that is not UTF-8")


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    import onnx.inliner

    # The inliner drops an attribute that a call leaves to the function's default.
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    for node in list(all_parts(proto, onnx.NodeProto)):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = names_in(node.attribute)
            node.attribute.extend(default for default in function.attribute_proto if default.name not in given)
    return onnx.inliner.inline_local_functions(proto, convert_version=True)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in running order, which the standard demands and some converters neglect."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    given = names_in(graph.input) | names_in(graph.initializer)
    given.update(tensor.values.name for tensor in graph.sparse_initializer)
    needs = [[name for name in reads(node) if name not in given] for node in graph.node]
    wanted = [name for names in needs for name in names] + [value.name for value in graph.output]
    for name in wanted:
        if name not in producers and name not in given:
            raise ValueError(f"nothing in the graph produces {name!r}")
    if all(producers[name] < index for index, names in enumerate(needs) for name in names):
        return
    sorter = TopologicalSorter({index: [producers[n] for n in names] for index, names in enumerate(needs)})
    try:
        set_nodes(graph, [graph.node[index] for index in sorter.static_order()])
    except CycleError:
        if twice := [
            name for name, times in Counter(x for node in graph.node for x in node.output if x).items() if times > 1
        ]:
            raise BndiagError(
                f"two of its nodes give {twice[0]!r}; export it with another name for that output"
            ) from None
        raise ValueError("the graph has a cycle") from None


def name_nodes(graph: onnx.GraphProto) -> dict[str, str]:
    """Name every node uniquely. Returns the name that each had, by its new name."""
    unique, names = UniqueNames(), {}
    for node in sorted(all_nodes(graph), key=lambda node: not is_op(node, "BatchNormalization")):
        name = node_name(node)
        node.name = unique.claim(name)
        names[node.name] = name
    return names


def _settle_optional_outputs(graph: onnx.GraphProto) -> bool:
    """onnxruntime crashes on a batch norm whose optional outputs are empty names: drop or name them.

    Returns whether there were any.
    """
    found = False
    for node in all_nodes(graph):
        if not is_op(node, "BatchNormalization"):
            continue
        found |= not all(node.output)
        training_mode = attributes(node).get("training_mode")
        wanted = 3 if training_mode else 5 if any(node.output[1:]) else 1
        outputs = [*node.output, "", "", "", ""][:wanted]
        node.output[:] = [name or f"{node.name}:{index}" for index, name in enumerate(outputs)]
    return found


def _inputs(source: OnnxSource) -> tuple[InputSpec, ...]:
    graph, specs = source.proto.graph, []
    for value in fed_inputs(graph):
        element = value.type.tensor_type.elem_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element).name if element else "object"
        spec = InputSpec(value.name, dtype, declared_shape(value), tokens=_table_rows(graph, value.name))
        axes = tuple("" if axis.dim_value > 0 else axis.dim_param or "?" for axis in value.type.tensor_type.shape.dim)
        usual = _compared_with(source, value.name) if spec.shape in ((), (1,)) and "int" in dtype else None
        specs.append(replace(spec, calibrated=_calibrated_range(graph, value.name), axes=axes, usual=usual))
    return tuple(specs)


def _compared_with(source: OnnxSource, name: str) -> float | None:
    same, scope = {name}, source.scope()
    for node in (node for node in source.proto.graph.node if not same.isdisjoint(node.input)):
        if is_op(node, "Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape"):
            same.add(node.output[0])
        constants = (scope.value(other) for other in node.input if is_op(node, "Equal") and other not in same)
        if (found := next(constants, None)) is not None and found.size == 1:
            return found.item()
    return None


def _calibrated_range(graph: onnx.GraphProto, name: str) -> tuple[float, float] | None:
    quantizer = next((node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == name), None)
    if quantizer is None:
        return None
    stored = {tensor.name: tensor for tensor in graph.initializer if not tensor.data_location}
    numbers = [onnx.numpy_helper.to_array(stored[name]) for name in quantizer.input[1:] if name in stored]
    if len(numbers) != 2 or numbers[0].size != 1 or numbers[1].dtype.kind not in "iu" or not 0 < numbers[0] < math.inf:
        return None
    scale, zero, levels = numbers[0].item(), numbers[1].item(), np.iinfo(numbers[1].dtype)
    return (levels.min - zero) * scale, (levels.max - zero) * scale


def _table_rows(graph: onnx.GraphProto, name: str) -> int | None:
    """The number of rows in the smallest embedding table that this input indexes."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer if len(tensor.dims) == 2}
    indices, rows = {name}, []
    for node in (node for node in graph.node if node.input and node.output):
        if is_op(node, "Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze", "Flatten") and node.input[0] in indices:
            indices.add(node.output[0])
        elif node.op_type == "DequantizeLinear" and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        picks = {"Gather": [(0, 1)], "EmbedLayerNormalization": [(2, 0), (4, 1)]}.get(node.op_type, [])
        pairs = (
            (node.input[table], node.input[index]) for table, index in picks if max(table, index) < len(node.input)
        )
        axis = attributes(node).get("axis", 0) if node.op_type == "Gather" else 0
        rows += [tables[table][axis % 2] for table, index in pairs if table in tables and index in indices]
    return min(rows, default=None)


def _stored_format(graph: onnx.GraphProto) -> FloatFormat:
    """The float format that holds most of the weights."""
    sizes: Counter[FloatFormat] = Counter()
    for tensor in all_tensors(graph):
        if tensor.data_type in _FLOAT_TYPES:
            sizes[_FLOAT_TYPES[tensor.data_type]] += math.prod(tensor.dims)
    return sizes.most_common(1)[0][0] if sizes else FP32
