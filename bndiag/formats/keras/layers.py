"""A Keras model's norms as layers."""

import re
from dataclasses import replace
from pathlib import Path

from bndiag.errors import summarize
from bndiag.formats.keras.configs import NormConfig, norm_configs, paired
from bndiag.formats.keras.files import Saved, VariableGroup, read_saved
from bndiag.formats.pytorch.layers import fallback_epsilon
from bndiag.formats.pytorch.weights import Weights
from bndiag.formats.sniff import damaged
from bndiag.graph.model import Layer, Model, are_float_vectors, layer_without_statistics, with_neutrals
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.support.wording import UniqueNames, some

_LEGACY_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "variance"}
_NAMED_AS_ONE = re.compile(r"(?i)batch_?norm|(?<![a-z])bn(?![a-z])")
_RENORM_VARIABLES = 3
"""With renorm=True, this many variables follow the parameters. Only training uses them."""
_ROLES = {2: ("mean", "variance"), 3: ("bias", "mean", "variance"), 4: PARAMETER_NAMES}
"""Without a configuration, the number of a batch norm's variables tells their roles."""


def load_keras(path: Path, settings: Settings) -> Model:
    saved, reader = read_saved(path), _LayerReader(settings.assume_epsilon)
    try:
        layers = reader.layers(saved)
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, summarize(error, 120)) from error
    assumptions = []
    if reader.without_scale:
        assumptions.append(f"{some(reader.without_scale, 2)} store three vectors, and are assumed to have no scale")
    if any(layer.epsilon_source == "assumed" for layer in layers):
        assumptions.append("Keras's own default epsilon is 0.001")
    reason = "a Keras model is run only as --ref or --actual; export it to ONNX"
    skipped = () if settings.static else (Skipped("drift and shares", reason, "not-run"),)
    weights = Weights(saved.arrays)
    model = Model(str(path), "keras", layers, weights.stored_format, weights=weights.floats)
    return replace(model, assumptions=tuple(assumptions), skipped=skipped)


class _LayerReader:
    """`without_scale` names the layers that are only assumed to have none."""

    def __init__(self, assume_epsilon: float | None) -> None:
        self._fallback, self.without_scale = fallback_epsilon(assume_epsilon), list[str]()

    def layers(self, saved: Saved) -> tuple[Layer, ...]:
        """In the order of the configuration, and then those that it does not list."""
        configs = list(norm_configs(saved.architecture))
        order: dict[NormConfig | None, int] = {config: index for index, config in enumerate(configs)}
        found: list[tuple[NormConfig | None, Layer]] = []
        for group, config in paired(list(saved.groups()), configs):
            if config and config.norm:
                found.append((config, _without_statistics(config, config.norm, group.arrays)))
            elif layer := self._batch_norm(group, config):
                found.append((config, layer))
        names = {layer.name for _, layer in found}
        without_variables = (config for config in configs if config.name not in names)
        found += [(config, _without_statistics(config, config.norm, {})) for config in without_variables if config.norm]
        found.sort(key=lambda pair: order.get(pair[0], len(order)))
        ids = UniqueNames()
        return tuple(replace(layer, id=ids.claim(layer.name)) for _, layer in found)

    def _batch_norm(self, group: VariableGroup, config: NormConfig | None) -> Layer | None:
        if "moving_variance" in group.arrays:
            name = config.name if config else group.place[-1]
            found = {_LEGACY_NAMES[key]: array for key, array in group.arrays.items() if key in _LEGACY_NAMES}
        elif config:
            name, has = config.name, config.options
            roles = ["scale"] * has.get("scale", True) + ["bias"] * has.get("center", True) + ["mean", "variance"]
            found = dict(zip(roles, group.arrays.values(), strict=False))
        else:
            name, found = group.name or "/".join(group.place), _unlisted_parameters(group)
            if not found:
                return None
            if "bias" in found and "scale" not in found:
                self.without_scale.append(name)
        size, dtype = found["variance"].size, found["variance"].dtype
        if not are_float_vectors(found.values()):
            raise ValueError(f"the parameters of batch norm {name} are not float vectors of one length")
        vectors = with_neutrals(found, size, dtype)
        epsilon, source = self._fallback
        if config:
            epsilon, source = float(config.options["epsilon"]), "model"
        return Layer(name, name, "BatchNormalization", epsilon=epsilon, epsilon_source=source, **vectors)


def _unlisted_parameters(group: VariableGroup) -> dict[str, Array]:
    """In a custom block, only its numbered variables show a batch norm. Any other layer gives no parameters."""
    values = list(group.arrays.values())
    are_vectors = all(is_float(value) and value.size and value.shape == (values[0].size,) for value in values)
    own = len(values) - _RENORM_VARIABLES if len(values) > len(PARAMETER_NAMES) else len(values)
    if not (group.is_numbered and are_vectors and own in _ROLES):
        return {}
    found = dict(zip(_ROLES[own], values, strict=False))
    is_named = any(map(_NAMED_AS_ONE.search, (group.name, *group.place[-1:])))
    # Two vectors are as likely a layer norm's.
    is_plausible = len(values) == len(PARAMETER_NAMES) or (len(values) > 2 and not (found["variance"] < 0).any())
    return found if is_named or is_plausible else {}


def _without_statistics(config: NormConfig, norm: Norm, arrays: dict[str, Array]) -> Layer:
    options = config.options
    has_scale = options.get("scale", True) or options.get("rms_scaling", False)
    keys = ["gamma"] * has_scale + ["beta"] * options.get("center", False)
    found = arrays if arrays.keys() & {"gamma", "beta"} else dict(zip(keys, arrays.values(), strict=False))
    if not are_float_vectors(found.values()):
        raise ValueError(f"the parameters of {config.name} are not float vectors of one length")
    epsilon, scale, bias = float(options["epsilon"]), found.get("gamma"), found.get("beta")
    return layer_without_statistics(config.name, config.class_name, norm, epsilon, scale, bias)
