"""Running a converted OpenVINO file, model.xml with its model.bin. For the child process only."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, last_line
from bndiag.formats.originals.dump_script import Activations
from bndiag.formats.originals.original import Description
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.support.imports import Factory
from bndiag.support.wording import UniqueNames

PRECISION_HINT = "INFERENCE_PRECISION_HINT"
PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
"""By the name of OpenVINO's type."""
_WIDEST_LEVELS = 8
_COPIES = ("Parameter", "Result", "Reshape", "Squeeze", "Unsqueeze", "Convert")


def import_library() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or the import itself is reported
    try:
        import openvino
    except ImportError:
        raise BndiagError("OpenVINO is missing; pip install 'bndiag[openvino]'") from None
    return openvino


def load(path: Path, trust: bool, factory: Factory | None) -> "IrModel":
    try:
        return IrModel(path)
    except RuntimeError as error:
        raise BndiagError(
            f"OpenVINO does not load it ({last_line(error)}); convert it again, and keep its .bin beside it"
        ) from error


class IrModel:
    """The outputs come from a run as deployed, and the inner tensors from one in which all are outputs."""

    def __init__(self, path: Path) -> None:
        openvino = import_library()
        core = openvino.Core()
        model = core.read_model(path)
        inputs = tuple(map(_spec, model.inputs))
        names = UniqueNames()
        self._outputs = {names.claim(name): place for place, name in _output_names(model.outputs)}
        self._deployed = core.compile_model(model, "CPU")
        inner = _layer_results(model)
        self._inner = [names.claim(_name(port)) for port in inner]
        self._traced = core.compile_model(openvino.Model(inner, model.get_parameters()), "CPU") if inner else None

        chosen = PRECISIONS[self._deployed.get_property(PRECISION_HINT).get_type_name()]
        operators = model.get_ordered_ops()
        is_quantized = any(
            operator.get_type_name() == "FakeQuantize" or _is_compressed(operator) for operator in operators
        )
        stored = {
            operator.get_element_type().get_type_name()
            for operator in operators
            if operator.get_type_name() == "Constant"
        }
        weights = next((PRECISIONS[kind] for kind in ("bf16", "f16") if kind in stored), None)
        runtime = f"OpenVINO {openvino.__version__.partition('-')[0]}"
        notes = (f"OpenVINO chose to compute in {chosen} on this CPU",) if chosen != "fp32" else ()
        self.description = Description(inputs, runtime, "int8" if is_quantized else chosen, weights, notes)

    def run(self, inputs: Sequence[Array]) -> Activations:
        found = Activations(ordered=True)
        given = [_as_given(*pair) for pair in zip(inputs, self._deployed.inputs, strict=True)]
        results = _results(self._deployed, given)
        found.outputs.update({name: results[place] for name, place in self._outputs.items()})
        if self._traced:
            found.inner.update(zip(self._inner, _results(self._traced, given), strict=True))
        return found


def _is_compressed(operator: Any) -> bool:
    """Whether it gives a weight: a matrix of narrow levels times a constant scale."""
    if operator.get_type_name() != "Multiply":
        return False
    sources = [_constant_behind(value) for value in operator.input_values()]
    narrow = (source for source in sources if source and source.get_element_type().bitwidth <= _WIDEST_LEVELS)
    return all(sources) and any(sum(size > 1 for size in source.get_shape()) > 1 for source in narrow)


def _constant_behind(value: Any) -> Any:
    """Through a change of type and a zero point. None if there is none."""
    while value.get_node().get_type_name() in ("Convert", "Subtract"):
        value = value.get_node().input_value(0)
    return value if value.get_node().get_type_name() == "Constant" else None


def _is_bf16(port: Any) -> bool:
    """OpenVINO takes and gives its bits in arrays of float16."""
    return bool(port.get_element_type().get_type_name() == "bf16")


def _as_given(array: Array, port: Any) -> Array:
    return array.astype(numpy_dtype("bfloat16")).view(np.float16) if _is_bf16(port) else array


def _results(compiled: Any, inputs: list[Array]) -> list[Array]:
    pairs = zip(compiled(inputs).to_tuple(), compiled.outputs, strict=True)
    return [
        array.view(numpy_dtype("bfloat16")).astype(np.float32) if _is_bf16(port) else array for array, port in pairs
    ]


def _name(port: Any) -> str:
    return port.get_any_name() if port.get_names() else port.get_node().get_friendly_name()


def _output_names(ports: Sequence[Any]) -> Iterator[tuple[int, str]]:
    """With their places. A tensor that is given twice under one name is one output, as it is in the ONNX file."""
    seen = set[tuple[str, int, str]]()
    for place, port in enumerate(ports):
        source = port.get_node().input_value(0)
        keys = [(source.get_node().get_name(), source.get_index(), name) for name in (_name(port), *sorted(port.names))]
        if key := next((candidate for candidate in keys if candidate not in seen), None):
            seen.add(key)
            yield place, key[-1]


def _spec(port: Any) -> InputSpec:
    sizes = port.get_partial_shape()
    shape = tuple(size.get_length() if size.is_static else None for size in sizes) if sizes.rank.is_static else None
    dtype = "float32" if _is_bf16(port) else np.dtype(port.get_element_type().to_dtype()).name
    return InputSpec(_name(port), dtype, shape)


def _layer_results(model: Any) -> list[Any]:
    """The real-valued tensors that depend on the inputs' values, in running order, without the outputs."""
    varying = {parameter.get_name() for parameter in model.get_parameters()}
    final = {result.input_value(0) for result in model.get_results()}
    found = []
    for operator in model.get_ordered_ops():
        sources = (value.get_node().get_name() for value in operator.input_values())
        if operator.get_type_name() != "ShapeOf" and not varying.isdisjoint(sources):
            varying.add(operator.get_name())
            if operator.get_type_name() not in _COPIES:
                found += [port for port in operator.outputs() if port.get_element_type().is_real()]
    return [port for port in found if port not in final]
