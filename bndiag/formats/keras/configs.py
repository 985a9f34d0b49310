"""The norms in a Keras model's configuration, and which of them a group of variables belongs to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bndiag.formats.keras.files import CONTAINERS, VariableGroup
from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE, USUAL

_OTHER_NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization")
_AFFINE_VARIABLES = {"gamma", "beta", "scale"}
Place = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class NormConfig:
    """`place` is where Keras 3 saves its variables: attributes, and classes numbered in order.

    `names` are those of the layers around it and its own, without the model's. `norm` is None for a batch norm.
    """

    class_name: str
    options: dict[str, Any]
    place: Place
    names: tuple[str, ...]
    norm: Norm | None = None

    @property
    def name(self) -> str:
        return self.options["name"]


def norm_configs(node: Any, place: Place = (), around: tuple[str, ...] = ()) -> Iterator[NormConfig]:
    """The norms within a node of the configuration, in its order."""
    class_name, options = node.get("class_name", ""), node.get("config", {})
    options = {"layers": options} if isinstance(options, list) else options  # the oldest Sequential
    if not isinstance(options, dict):
        return
    names = (*around, str(options.get("name")))
    is_batch_norm = "BatchNormalization" in class_name or {"momentum", "center"} <= options.keys()
    if is_batch_norm and "epsilon" in options:
        yield NormConfig(class_name, options, place, names[1:])
    elif class_name in _OTHER_NORMS:
        yield NormConfig(class_name, options, place, names[1:], _other_norm(class_name, options))
    else:
        for inner, child in _children(options):
            yield from norm_configs(child, (*place, *inner), names)


def _children(options: dict[str, Any]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """A model's layers, and those that a wrapper or a custom block lists."""
    for key, value in options.items():
        attribute = () if key in CONTAINERS else (key,)
        if _is_object(value):
            yield attribute, value
        uses: Counter[str] = Counter()
        for child in filter(_is_object, value if isinstance(value, list) else ()):
            name = _snake_case(child["class_name"])
            yield (*attribute, f"{name}_{uses[name]}" if uses[name] else name), child
            uses[name] += 1


def _is_object(value: object) -> bool:
    return isinstance(value, dict) and "class_name" in value


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


def _other_norm(class_name: str, options: dict[str, Any]) -> Norm:
    if class_name == "GroupNormalization":
        return GroupNorm(None if options["groups"] == -1 else options["groups"], channels_last=options["axis"] != 1)
    axes = tuple(options["axis"]) if isinstance(options["axis"], list) else (options["axis"],)
    formula = MEAN_SQUARE if class_name == "RMSNormalization" else USUAL
    return LayerNorm(axes, formula=replace(USUAL, subtracts_mean=False) if options.get("rms_scaling") else formula)


def paired(
    groups: Sequence[VariableGroup], configs: Sequence[NormConfig]
) -> Iterator[tuple[VariableGroup, NormConfig | None]]:
    """A name is unique only among its siblings, so it counts only where the place does not tell."""
    by_place, places = {config.place: config for config in configs}, {group.place for group in groups}
    displaced = [config for config in configs if config.place not in places]
    for group in groups:
        if not group.is_numbered:
            yield group, _by_path(group, configs)
        elif group.place in by_place:
            yield group, by_place[group.place]
        else:
            yield group, _closest(group, [config for config in displaced if config.name == group.name])


def _closest(group: VariableGroup, namesakes: Sequence[NormConfig]) -> NormConfig | None:
    if len(namesakes) > 1:
        namesakes = [config for config in namesakes if config.place[:-1] == group.place[:-1]]
    return namesakes[0] if len(namesakes) == 1 else None


def _by_path(group: VariableGroup, configs: Sequence[NormConfig]) -> NormConfig | None:
    """An .h5 file keeps variables under the outermost layer's name, then under some of the names within it."""
    has_statistics = "moving_variance" in group.arrays
    if not (has_statistics or group.arrays.keys() <= _AFFINE_VARIABLES):
        return None
    path = f"/{group.path.removeprefix('model_weights/')}/"
    of_its_kind = (config for config in configs if (config.norm is None) == has_statistics and config.names)
    within = [config for config in of_its_kind if path.startswith(f"/{config.names[0]}/")]
    named = [config for config in within if path.endswith(f"/{config.name}/")]
    candidates = named or [config for config in within if f"/{_scope_name(config)}/" in path]
    scores = {config: sum(f"/{name}/" in path for name in config.names) for config in candidates}
    best = [config for config in candidates if scores[config] == max(scores.values())]
    return best[0] if len(best) == 1 else None


def _scope_name(config: NormConfig) -> str:
    """In Keras 2, the variables of a layer in a wrapper, such as TimeDistributed, bear the wrapper's name."""
    is_wrapped = config.place[-1:] == ("layer",) and len(config.names) > 1
    return config.names[-2] if is_wrapped else config.name
