"""What an exporter has noted of the model that it came from."""

import re
from pathlib import PureWindowsPath
from typing import Literal

import onnx

from bndiag.formats.onnx.graphs import STANDARD_DOMAINS, all_nodes, attributes, is_op
from bndiag.graph.model import Origin
from bndiag.graph.steps import Provenance, Reads, is_numbered

_COMPUTED_OPERAND = "onnx::Conv_"
_BATCH_NORM_NAME = re.compile(rf"batch_?norm|(?<![a-z])bn(?![a-z])|{_COMPUTED_OPERAND}", re.IGNORECASE)
"""Matches the name of a node, a tensor or a module's class. torch names a folded filter "onnx::Conv_12"."""
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_OF_TORCH = re.compile(r"[\\/]torch[\\/]")


def origin_of(proto: onnx.ModelProto) -> Origin:
    nodes = all_nodes(proto.graph)
    exported_from = _exported_from(str(proto.producer_name).lower())
    had_batch_norms = None
    if any(_recalls_a_batch_norm(node) for node in nodes):
        had_batch_norms = True
    elif exported_from == "pytorch" or not any(is_op(node, "Conv", "ConvTranspose") for node in nodes):
        had_batch_norms = False  # torch's exporters leave a trace of each fold, and most folds go into a convolution
    paths = {node.name: _module_path(node) for node in nodes}
    products = (node for node in nodes if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1:])
    modules = {node.input[1]: paths[node.name] or _path_in_name(node.name) for node in products}
    names = {name: f"{module}.weight" for name, module in modules.items() if module and is_numbered(name)}
    return Origin(exported_from, had_batch_norms, paths, weight_names=names)


def _exported_from(producer: str) -> Literal["pytorch", "tensorflow"] | None:
    if "torch" in producer:
        return "pytorch"
    return "tensorflow" if producer.startswith(("tf", "tensorflow", "keras")) else None


def _recalls_a_batch_norm(node: onnx.NodeProto) -> bool:
    inputs = list(node.input)
    if is_op(node, "Conv") and not any(name.startswith(_COMPUTED_OPERAND) for name in inputs[2:]):
        # A fold gives a new bias too. A new filter alone is a weight norm's.
        inputs = [name for name in inputs if not name.startswith(_COMPUTED_OPERAND)]
    words = (node.op_type, node.name, *inputs, _metadata(node, "class_hierarchy"))
    return _BATCH_NORM_NAME.search(" ".join(words)) is not None


def _metadata(node: onnx.NodeProto, key: str) -> str:
    return next((str(prop.value) for prop in node.metadata_props if prop.key == f"pkg.torch.onnx.{key}"), "")


def _module_path(node: onnx.NodeProto) -> str | None:
    """The scopes read "['', 'stem', 'stem.1', 'batch_norm']": the modules from the outside in, then the operator."""
    modules = re.findall("'([^']*)'", _metadata(node, "name_scopes"))[:-1]
    weight = node.input[1] if is_op(node, "Conv", "ConvTranspose", "Gemm") and len(node.input) > 1 else ""
    if weight.endswith(".weight") and "batch_norm" in _metadata(node, "class_hierarchy"):
        return weight.removesuffix(".weight")  # with a batch norm folded in, it has that one's scopes
    return modules[-1] if modules and modules[-1] else None


def default_attributes(op: str, opset: int) -> dict[str, object]:
    formals = onnx.defs.get_schema(op, opset).attributes.items()
    return {
        name: onnx.helper.get_attribute_value(formal.default_value)
        for name, formal in formals
        if formal.default_value.type
    }


def provenance(node: onnx.NodeProto, opset: int) -> Provenance:
    """The settings have the standard's names. An attribute that has its default is left out."""
    is_known = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset)
    names = [formal.name for formal in onnx.defs.get_schema(node.op_type, opset).inputs] if is_known else []
    usual = default_attributes(node.op_type, opset) if is_known else {}
    settings = {name: value for name, value in attributes(node).items() if value != usual.get(name)}
    settings |= {names[at] if at < len(names) else f"input {at}": Reads(x) for at, x in enumerate(node.input) if x}
    frames = [frame for frame in _FRAME.findall(_metadata(node, "stack_trace")) if not _OF_TORCH.search(frame[0])]
    source = f"{PureWindowsPath(frames[-1][0]).name}:{frames[-1][1]}" if frames else None
    return Provenance(_module_path(node) or _path_in_name(node.name), source, settings)


def _path_in_name(name: str) -> str | None:
    """torch's older exporter names a node "/layer1/layer1.0/conv1/Conv", in which a list's name is repeated."""
    modules = name.split("/")[1:-1] if name.startswith("/") else []
    kept = [own for own, later in zip(modules, [*modules[1:], ""], strict=False) if not later.startswith(f"{own}.")]
    return ".".join(kept) or None
