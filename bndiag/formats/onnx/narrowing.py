"""Converting a float32 model to fp16 or bf16, with some nodes left as they are."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from bndiag.errors import BndiagError, summarize
from bndiag.formats.onnx.building import Builder, drop_unused, replace_inputs
from bndiag.formats.onnx.constants import Scope, scoped_nodes
from bndiag.formats.onnx.file import OnnxSource, name_nodes
from bndiag.formats.onnx.graphs import (
    STANDARD_DOMAINS,
    attributes,
    copy_of,
    is_op,
    set_nodes,
    subgraphs,
)
from bndiag.numerics.formats import FP16, Array, FloatFormat, numpy_dtype

BF16_SINCE = 22
"""From this opset on, convolutions and pools take bf16."""
_FLOAT32 = onnx.TensorProto.FLOAT
_WITH_SETTINGS = ("Resize", "Upsample", "Dropout")
"""Only the first input of these operators is data. The others are settings, which stay as they are."""
_SCALE_PER_CHANNEL_SINCE = 21
"""In earlier opsets, GroupNormalization has a scale and a bias per group, and onnx's converter leaves them so."""


@dataclass(frozen=True)
class Narrowed:
    """`names` has, for each value that is computed in the narrow format, its name in the `source`."""

    source: OnnxSource
    names: dict[str, str]


class Narrowing:
    """`floats` are the float32 values that depend on the inputs. The inputs and outputs stay float32, but for `ends`.

    `places` has the nodes that can be converted, each with the places of its operands that are converted with it. The
    branches and bodies of a node are converted with it, and still take and give float32.
    """

    def __init__(
        self,
        source: OnnxSource,
        narrow: FloatFormat,
        floats: Collection[str],
        nodes: Collection[str],
        ends: Collection[str] = (),
    ) -> None:
        """Only `nodes` are considered."""
        self._source, self._narrow, self._floats, self._ends = source, narrow, floats, ends
        graph = source.proto.graph
        self.nodes = list(scoped_nodes(graph, source.scope()))
        self._scopes = {node.name: scope for node, scope in self.nodes}
        self._type = helper.np_dtype_to_tensor_dtype(numpy_dtype(narrow.dtype))
        found = ((node.name, self._places(node)) for node, _ in self.nodes if node.name in nodes)
        self.places = {name: places for name, places in found if places}
        self.choices = [node.name for node in graph.node if self.narrow_nodes((), [node])]

    def narrow_nodes(self, wide: Collection[str], nodes: Iterable[onnx.NodeProto] | None = None) -> set[str]:
        """The names of the converted nodes among `nodes` and their subgraphs, or else in the whole model."""
        found = set()
        for node in (node for node in nodes or self._source.proto.graph.node if node.name not in wide):
            found |= {node.name} & self.places.keys()
            found.update(
                name for inner in subgraphs(node) if inner.node for name in self.narrow_nodes(wide, inner.node)
            )
        return found

    def _is_float32(self, name: str, scope: Scope) -> bool:
        if name in self._floats or not (name and scope.is_constant(name)):
            return name in self._floats
        value = scope.value(name)
        return value is None or value.dtype == np.float32

    def _places(self, node: onnx.NodeProto) -> Sequence[int]:
        """The operands to convert. There are none unless all the node's results would follow into the narrow type."""
        if node.domain not in STANDARD_DOMAINS or any(subgraphs(node)) or not onnx.defs.has(node.op_type):
            return ()
        schema, wanted = onnx.defs.get_schema(node.op_type, self._source.opset), f"tensor({self._narrow.dtype})"
        allowed = {rule.type_param_str for rule in schema.type_constraints if wanted in rule.allowed_type_strs}
        data = node.input[:1] if node.op_type in _WITH_SETTINGS else node.input
        types = {at: schema.inputs[min(at, len(schema.inputs) - 1)].type_str for at in range(len(data))}
        places = [
            at for at, kind in types.items() if kind in allowed and self._is_float32(data[at], self._scopes[node.name])
        ]
        formal = [schema.outputs[min(at, len(schema.outputs) - 1)] for at in range(len(node.output))]
        results = {output.type_str for name, output in zip(node.output, formal, strict=True) if name in self._floats}
        gives_a_sequence = any(kind.startswith("seq") for output in formal for kind in list(output.types)[:1])
        is_sequence_op = gives_a_sequence and not is_op(node, "Identity")
        return places if results <= {types[at] for at in places} and not is_sequence_op else ()

    def beyond_range(self, node: onnx.NodeProto) -> bool:
        """Whether the node reads a constant that would overflow. A Clip's bound works as well when it is clamped."""
        constants = (self._scopes[node.name].value(node.input[at]) for at in self.places.get(node.name, ()))
        sizes = (np.abs(array[np.isfinite(array)]).max(initial=0) for array in constants if array is not None)
        return not is_op(node, "Clip") and any(size > self._narrow.largest for size in sizes)

    def _rounded(self, values: Array) -> Array:
        """A finite number stays finite. A lone one, such as an epsilon, also stays off 0."""
        least = self._narrow.smallest_subnormal if values.size == 1 else 0
        kept = np.copysign(np.abs(values).clip(least, self._narrow.largest), values)
        return np.where(np.isfinite(values) & (values != 0), kept, values).astype(numpy_dtype(self._narrow.dtype))

    def converted(self, wide: Collection[str]) -> Narrowed:
        """A value keeps its name in float32, so that the nodes which stay as they are need no change."""
        builder, twins, names = Builder.on_copy(self._source), {name: name for name in self._ends}, dict[str, str]()
        graph, narrow = self._source.proto.graph, self.narrow_nodes(wide)
        in_float32 = {name: builder.value(f"{name}_fp32") for name in self._ends}
        for name in (value.name for value in graph.input if value.name in self._ends):
            builder.add("Cast", [name], in_float32[name], to=_FLOAT32)
        nodes = builder.take_pending() + self._converted_nodes(graph, narrow, builder, twins, in_float32, names)
        return Narrowed(self._finished(builder.with_nodes(nodes), twins), names)

    def _converted_nodes(
        self,
        graph: onnx.GraphProto,
        narrow: Collection[str],
        builder: Builder,
        twins: dict[str, str],
        in_float32: Mapping[str, str],
        names: dict[str, str],
    ) -> list[onnx.NodeProto]:
        """`twins` has the narrow form of each value, and `in_float32` the wide one of each end. Fills `names`."""
        nodes, suffix = list[onnx.NodeProto](), self._narrow.name

        def twin_of(name: str, scope: Scope) -> str:
            if name not in twins and (value := scope.value(name)) is not None:
                twins[name] = builder.constant(f"{name}_{suffix}", self._rounded(value))
            elif name not in twins:
                twins[name] = builder.add("Cast", [name], builder.value(f"{name}_{suffix}"), to=self._type)
            return twins[name]

        for node in map(copy_of, graph.node):
            places, scope = self.places[node.name] if node.name in narrow else (), self._scopes[node.name]
            if is_op(node, "Shape", "Size") and node.input[0] not in twins:  # it needs no Cast of its own
                places = ()
            for inner in subgraphs(node):
                set_nodes(inner, self._converted_nodes(inner, narrow, builder, dict(twins), in_float32, {}))
                drop_unused(inner)
            for at, name in enumerate(node.input):
                node.input[at] = twin_of(name, scope) if at in places else in_float32.get(name, name)
            builder.pending.append(node)
            for at, name in enumerate(node.output):
                if places and name in self._floats:
                    twins[name] = name if name in self._ends else builder.value(f"{name}_{suffix}")
                    node.output[at] = names[name] = twins[name]
                    builder.add("Cast", [twins[name]], in_float32.get(name, name), to=_FLOAT32)
                elif name in self._ends:
                    node.output[at] = names[name] = in_float32[name]
                    builder.add("Cast", [in_float32[name]], name, to=self._type)
            nodes += builder.take_pending()
        return _kept_from_fusing(nodes, set(names.values()), builder) if self._narrow is FP16 else nodes

    def _finished(self, source: OnnxSource, twins: Mapping[str, str]) -> OnnxSource:
        """Declares each narrow twin with the shape of its float32 value, and the ends with the narrow type."""
        graph = source.proto.graph
        for value in [value for value in graph.value_info if twins.get(value.name, value.name) != value.name]:
            twin = graph.value_info.add(name=twins[value.name], type=value.type)
            twin.type.tensor_type.elem_type = self._type
        for value in (value for value in (*graph.input, *graph.output, *graph.value_info) if value.name in self._ends):
            value.type.tensor_type.elem_type = self._type
        drop_unused(graph)
        return source


def _kept_from_fusing(nodes: Sequence[onnx.NodeProto], narrow: set[str], builder: Builder) -> list[onnx.NodeProto]:
    """onnxruntime crashes as it loads an fp16 MatMul into which it has fused a Transpose of the batch axis."""
    moved = {node.output[0] for node in nodes if _moves_the_batch_inward(node)} & narrow
    guarded: dict[str, str] = {}
    for node in nodes:
        if is_op(node, "MatMul"):
            for name in (name for name in node.input if name in moved and name not in guarded):
                guarded[name] = builder.add_barrier(name, f"{name}_unfused")
            replace_inputs(node, guarded)
        builder.pending.append(node)
    return builder.take_pending()


def _moves_the_batch_inward(node: onnx.NodeProto) -> bool:
    """Whether a Transpose moves axis 0 to one of the last two places, past at least one other batch axis."""
    order = list(attributes(node).get("perm", ())) if is_op(node, "Transpose") else []
    return len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) and 0 in order[-2:]


def raised(source: OnnxSource, opset: int) -> OnnxSource:
    """The converter does not always keep what a node computes, so the caller must compare the two."""
    try:
        proto = onnx.version_converter.convert_version(source.proto, opset)
        name_nodes(proto.graph)
        oldest = helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = max(proto.ir_version, oldest)
        result = replace(source, proto=proto, opset=opset, is_derived=True)
        if source.opset < _SCALE_PER_CHANNEL_SINCE <= opset:
            _spread_over_channels(result)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise cannot_raise(source, opset, summarize(error, 120)) from error
    return result


def cannot_raise(source: OnnxSource, opset: int, reason: str) -> BndiagError:
    return BndiagError(f"{source.path}: cannot be converted to opset {opset} ({reason}); export it with that opset")


def _spread_over_channels(source: OnnxSource) -> None:
    graph, builder = source.proto.graph, Builder(source)
    for node, scope in list(scoped_nodes(graph, source.scope())):
        if not is_op(node, "GroupNormalization"):
            continue
        channels, groups = (*(scope.shape(node.input[0]) or ()), None, None)[1], attributes(node)["num_groups"]
        for place in (1, 2):
            if (vector := scope.value(node.input[place])) is None or channels is None:
                raise RuntimeError(f"the channels or the parameters of {node.name} are not in the file")
            if vector.size == groups:
                spread = np.repeat(vector, channels // vector.size)
                node.input[place] = builder.constant(f"{node.input[place]}_per_channel", spread)
    drop_unused(graph)
