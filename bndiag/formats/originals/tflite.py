"""Running a TFLite file with LiteRT. For the child process only."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.originals.dump_script import Activations
from bndiag.formats.originals.original import Description, are_numbered, chosen_signature
from bndiag.formats.sniff import natural_order
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array
from bndiag.support.imports import Factory
from bndiag.support.wording import UniqueNames

_COPIES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE")
Details = Mapping[str, Any]
"""LiteRT's description of a tensor."""


def import_library() -> Any:
    from ai_edge_litert import interpreter

    return interpreter


def load(path: Path, trust: bool, factory: Factory | None) -> "TfliteModel":
    try:
        return TfliteModel(path)
    except (ValueError, RuntimeError) as error:
        raise BndiagError(f"LiteRT does not load it ({summarize(error, 120)}); convert or download it again") from error


class TfliteModel:
    """The outputs come from a run as deployed, and the inner tensors from one that keeps them all."""

    def __init__(self, path: Path) -> None:
        litert = import_library()
        self._deployed = litert.Interpreter(model_path=str(path))
        self._traced = litert.Interpreter(model_path=str(path), experimental_preserve_all_tensors=True)
        self._inputs, self._outputs, assumptions = _ends(litert.Interpreter(model_path=str(path)))
        self._inner = _layer_results(self._traced, self._inputs, self._outputs)
        tensors = self._traced.get_tensor_details()
        is_quantized = any(_is_quantized(tensor) for tensor in tensors)
        self.description = Description(
            tuple(_spec(name, details) for name, details in self._inputs.items()),
            f"LiteRT {version('ai-edge-litert')}",
            "int8" if is_quantized else "fp32",
            "fp16" if any(tensor["dtype"] == np.float16 for tensor in tensors) else None,
            assumptions,
        )

    def run(self, inputs: Sequence[Array]) -> Activations:
        """Quantised tensors are given as the numbers that they stand for, unless the inputs came quantised too."""
        pairs = list(zip(self._inputs.values(), inputs, strict=True))
        came_quantized = any(_is_quantized(details) and array.dtype == details["dtype"] for details, array in pairs)
        for interpreter in (self._deployed, self._traced):
            for details, array in pairs:
                interpreter.resize_tensor_input(details["index"], array.shape)
            interpreter.allocate_tensors()
            interpreter.reset_all_variables()  # Or a fused recurrent layer starts from the last sample's state.
            for details, array in pairs:
                interpreter.set_tensor(details["index"], _as_stored(array, details))
            interpreter.invoke()
        found, names = Activations(ordered=are_numbered(self._outputs)), UniqueNames(self._outputs)
        for name, details in self._outputs.items():
            stored = self._deployed.get_tensor(details["index"])
            found.outputs[name] = stored if came_quantized else _as_numbers(stored, details)
        for details in self._inner:
            name = details["name"].partition(";")[0]  # a fused operator lists all that went into it
            found.inner[names.claim(name)] = _as_numbers(self._traced.get_tensor(details["index"]), details)
        return found


def _ends(interpreter: Any) -> tuple[dict[str, Details], dict[str, Details], tuple[str, ...]]:
    """The inputs and the outputs by the names that the signature gives them, if there is one; and assumptions."""
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    signatures = list(interpreter.get_signature_list())
    if not signatures:
        return {details["name"]: details for details in inputs}, {details["name"]: details for details in outputs}, ()
    runners = {name: interpreter.get_signature_runner(name) for name in signatures}
    name, _ = chosen_signature([name for name in signatures if runners[name]._subgraph_index == 0])
    notes = (f"of {len(signatures)} signatures, {name} is run",) if len(signatures) > 1 else ()
    return _by_name(runners[name].get_input_details()), _by_name(runners[name].get_output_details()), notes


def _by_name(tensors: Mapping[str, Details]) -> dict[str, Details]:
    return {name: tensors[name] for name in sorted(tensors, key=natural_order)}


def _spec(name: str, details: Details) -> InputSpec:
    shape = tuple(None if size < 0 else int(size) for size in details["shape_signature"])
    return InputSpec(name, "float32" if _is_quantized(details) else np.dtype(details["dtype"]).name, shape)


def _layer_results(interpreter: Any, inputs: Mapping[str, Details], outputs: Mapping[str, Details]) -> list[Details]:
    """The real-valued tensors that depend on the inputs, in running order."""
    tensors = {detail["index"]: detail for detail in interpreter.get_tensor_details()}
    varying, final = ({end["index"] for end in ends.values()} for ends in (inputs, outputs))
    found = []
    for operator in interpreter._get_ops_details():
        if operator["op_name"] != "SHAPE" and varying.intersection(operator["inputs"]):
            varying.update(operator["outputs"])
            if operator["op_name"] not in _COPIES:
                found += [tensors[index] for index in operator["outputs"] if index in tensors and index not in final]
    return [details for details in found if np.dtype(details["dtype"]).kind == "f" or _is_quantized(details)]


def _is_quantized(details: Details) -> bool:
    return np.dtype(details["dtype"]).kind in "iu" and bool(details["quantization_parameters"]["scales"].any())


def _as_stored(array: Array, details: Details) -> Array:
    dtype = details["dtype"]
    if _is_quantized(details) and array.dtype != dtype:
        scale, zero = details["quantization"]
        array = np.clip(np.round(array / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(array, dtype, order="C")


def _as_numbers(stored: Array, details: Details) -> Array:
    if not _is_quantized(details):
        return stored
    scale, zero = details["quantization"]
    return (stored.astype(np.float32) - zero) * np.float32(scale)
