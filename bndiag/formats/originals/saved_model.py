"""Running a TensorFlow SavedModel. For the child process only."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.formats.originals.dump_script import Activations, to_array
from bndiag.formats.originals.original import Description, are_numbered, chosen_signature
from bndiag.formats.sniff import natural_order
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array
from bndiag.support.imports import Factory
from bndiag.support.wording import UniqueNames

_COPIES = ("Placeholder", "Identity", "IdentityN", "StopGradient", "Reshape", "Squeeze", "ExpandDims")
_PRODUCTS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "Mul")
_SUMS = ("BiasAdd", "Add", "AddV2")


def import_library() -> Any:
    import tensorflow

    return tensorflow


def load(path: Path, trust: bool, factory: Factory | None) -> "SavedModel":
    return SavedModel(path)


class SavedModel:
    """The outputs come from the signature as it is served, and the inner tensors from a frozen copy of its graph."""

    def __init__(self, path: Path) -> None:
        self._tf = tf = import_library()
        try:
            self._loaded = tf.saved_model.load(str(path))  # owns the variables
        except Exception as error:
            raise BndiagError(f"TensorFlow does not load it ({summarize(error, 120)}); export it again") from error
        if not self._loaded.signatures:
            raise BndiagError("it has no signature; export it with model.export(), or with signatures=")
        name, assumptions = chosen_signature(list(self._loaded.signatures))
        self._signature = self._loaded.signatures[name]
        declared = self._signature.structured_input_signature[1]
        specs = tuple(_spec(key, declared[key]) for key in sorted(declared, key=natural_order))
        try:
            self._inner = _inner_function(self._signature)
        except Exception as error:
            self._inner = None
            assumptions += (f"only the SavedModel's outputs are read ({summarize(error, 120)})",)
        self.description = Description(specs, f"TensorFlow {tf.__version__}", assumptions=assumptions)

    def run(self, inputs: Sequence[Array]) -> Activations:
        pairs = zip(self.description.inputs, inputs, strict=True)
        tensors = {spec.name: self._tf.cast(array, spec.dtype) for spec, array in pairs}
        results = self._signature(**tensors)
        outputs = {key: to_array(results[key]) for key in sorted(results, key=natural_order)}
        for key in (key for key, array in outputs.items() if array is None):
            raise BndiagError(f"its output {key} is no tensor of numbers")
        found, names = Activations({}, outputs, are_numbered(outputs)), UniqueNames(outputs)
        if self._inner:
            for key, tensor in self._inner(tensors).items():
                found.inner[names.claim(key)] = to_array(tensor)
        return found


def _spec(name: str, declared: Any) -> InputSpec:
    shape = None if declared.shape.rank is None else tuple(declared.shape.as_list())
    return InputSpec(name, declared.dtype.name, shape)


def _inner_function(signature: Any) -> Any:
    """From the inputs by name to the inner tensors by name. Freezing inlines the calls that hide them."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(signature, lower_control_flow=False)
    wanted = _layer_results(frozen)
    pruned = frozen.prune(frozen.inputs, wanted)
    names = [tensor.op.name.removeprefix("StatefulPartitionedCall/") for tensor in wanted]

    def inner(tensors: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(names, pruned(*(tensors[key] for key in sorted(tensors))), strict=True))

    return inner


def _layer_results(frozen: Any) -> list[Any]:
    """The float tensors that depend on the inputs, without copies, outputs, and products that still lack their bias."""
    varying = {tensor.name for tensor in frozen.inputs}
    outputs = {_copied(tensor).name for tensor in frozen.outputs}
    found: list[Any] = []
    for operation in frozen.graph.get_operations():
        if operation.type != "Shape" and any(tensor.name in varying for tensor in operation.inputs):
            varying.update(tensor.name for tensor in operation.outputs)
            found += [] if operation.type in _COPIES else operation.outputs[:1]

    def lacks_bias(tensor: Any) -> bool:
        readers = tensor.consumers()
        if tensor.op.type not in _PRODUCTS or len(readers) != 1 or readers[0].type not in _SUMS:
            return False
        return any(operand.name not in varying for operand in readers[0].inputs)

    return [
        tensor for tensor in found if tensor.dtype.is_floating and tensor.name not in outputs and not lacks_bias(tensor)
    ]


def _copied(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
