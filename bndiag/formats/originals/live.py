"""A Keras model that the library's caller hands over. It runs in this process, on the backend that it has."""

from collections.abc import Sequence
from typing import Any

from bndiag.formats.originals.dump_script import Activations, to_array
from bndiag.formats.originals.files import does_not_run
from bndiag.formats.originals.keras_model import KerasModel, layers_of
from bndiag.formats.originals.worker import in_words
from bndiag.graph.model import Layer, neutral
from bndiag.numerics.formats import Array
from bndiag.support.wording import UniqueNames

_ATTRIBUTES = {"scale": "gamma", "bias": "beta", "mean": "moving_mean", "variance": "moving_variance"}


class LiveKeras(KerasModel):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.label: str = f"the Keras model {model.name}"

    def run(self, inputs: Sequence[Array]) -> Activations:
        try:
            return super().run(inputs)
        except Exception as error:
            raise does_not_run(self.label, in_words(error)) from error

    def batch_norms(self) -> list[Layer]:
        ids = UniqueNames()
        built = (each for each in layers_of(self._model) if type(each).__name__ == "BatchNormalization" and each.built)
        return [_batch_norm(ids.claim(each.name), each) for each in built]


def _batch_norm(unique_name: str, norm: Any) -> Layer:
    variables = {key: getattr(norm, name, None) for key, name in _ATTRIBUTES.items()}
    stored = {key: to_array(each.numpy()).ravel() for key, each in variables.items() if each is not None}
    size, dtype = stored["variance"].size, stored["variance"].dtype
    vectors: dict[str, Any] = {key: stored.get(key, neutral(key, size, dtype)) for key in _ATTRIBUTES}
    return Layer(unique_name, norm.name, "BatchNormalization", epsilon=float(norm.epsilon), **vectors)
