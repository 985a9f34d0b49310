"""A Keras model that the library's caller hands over. It runs in this process, on the backend that it has."""

from collections.abc import Iterator, Sequence
from typing import Any

from bndiag.formats.originals.dump_script import Activations, to_array
from bndiag.formats.originals.files import does_not_run
from bndiag.formats.originals.keras_model import KerasModel, layers_of
from bndiag.formats.originals.worker import in_words
from bndiag.graph.model import Layer, Model, neutral
from bndiag.numerics.formats import FP32, Array
from bndiag.support.wording import UniqueNames

_ATTRIBUTES = {"scale": "gamma", "bias": "beta", "mean": "moving_mean", "variance": "moving_variance"}
_OF_FILTERS = ("kernel", "depthwise_kernel", "pointwise_kernel", "bias")


class LiveKeras(KerasModel):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.label: str = f"the Keras model {model.name}"

    def run(self, inputs: Sequence[Array]) -> Activations:
        try:
            return super().run(inputs)
        except Exception as error:
            raise does_not_run(self.label, in_words(error)) from error

    def weights(self) -> Model:
        ids, built = UniqueNames(), [layer for layer in layers_of(self._model) if layer.built]
        norms = [
            _batch_norm(ids.claim(layer.name), layer) for layer in built if type(layer).__name__ == "BatchNormalization"
        ]

        def filters() -> Iterator[tuple[str, Array]]:
            for place, layer in enumerate(built):
                variables = ((name, getattr(layer, name, None)) for name in _OF_FILTERS)
                yield from (
                    (f"{place}/{name}", to_array(variable.numpy()))
                    for name, variable in variables
                    if variable is not None
                )

        return Model(self.label, "keras", tuple(norms), FP32, weights=filters)


def _batch_norm(unique_name: str, norm: Any) -> Layer:
    variables = {key: getattr(norm, name, None) for key, name in _ATTRIBUTES.items()}
    stored = {key: to_array(variable.numpy()).ravel() for key, variable in variables.items() if variable is not None}
    size, dtype = stored["variance"].size, stored["variance"].dtype
    vectors: dict[str, Any] = {key: stored.get(key, neutral(key, size, dtype)) for key in _ATTRIBUTES}
    return Layer(unique_name, norm.name, "BatchNormalization", epsilon=float(norm.epsilon), **vectors)
