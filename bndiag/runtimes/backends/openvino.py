"""OpenVINO, on the CPU."""

from functools import cache
from pathlib import Path
from typing import Any

import onnx

from bndiag.formats.onnx.external_data import loadable
from bndiag.formats.originals.openvino_ir import PRECISION_HINT, PRECISIONS, import_library
from bndiag.numerics.formats import Array
from bndiag.runtimes.backends.backend import Backend, Loaded

_TYPES = {precision: name for name, precision in PRECISIONS.items()}
_ONE_PRODUCT = """<ir_version: 8, opset_import: ["" : 15]> g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }"""


class OpenVino(Backend):
    package = "openvino"

    def __init__(self) -> None:
        _core()

    def precision(self, asked: str | None) -> str:
        return _chosen(asked if asked in (None, *_TYPES) else "fp32")

    def load(self, model: onnx.ModelProto, precision: str, optimize: bool) -> Loaded:
        """OpenVINO has no switch for its optimisations, but fuses nothing across a tensor that is an output."""
        compiled = _compiled(model, precision)

        def run(inputs: dict[str, Array]) -> list[Array]:
            used = {name: inputs[name] for port in compiled.inputs for name in port.get_names() & inputs.keys()}
            return list(compiled(used).to_tuple())  # by place, since it drops the name of a step that does nothing

        return run


@cache
def _core() -> Any:
    return import_library().Core()


@cache
def _chosen(asked: str | None) -> str:
    """A precision that the CPU lacks is passed over in silence, so only a compiled model tells."""
    chosen = _compiled(onnx.parser.parse_model(_ONE_PRODUCT), asked).get_property(PRECISION_HINT)
    return PRECISIONS[chosen.get_type_name()]


def _compiled(model: onnx.ModelProto, precision: str | None) -> Any:
    options = {PRECISION_HINT: _TYPES[precision]} if precision else {}
    with loadable(model, Path()) as content:
        return _core().compile_model(_core().read_model(content), "CPU", options)
