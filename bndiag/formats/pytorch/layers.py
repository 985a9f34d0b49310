"""Extracting the layers of PyTorch weights."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.pytorch.weights import EPSILON_NAMES, Weights, is_float8, is_tensor, join, to_array
from bndiag.graph.folds import filter_peaks
from bndiag.graph.model import Layer, Producer, are_float_vectors, layer_without_statistics, with_neutrals
from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import RMS_EPSILON, LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE, USUAL
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import DEFAULT_EPSILON
from bndiag.records import EpsilonSource, Mode, Skipped

# PyTorch's names, then those that ports from other frameworks keep.
_KEYS = {
    "scale": ("weight", "gamma", "scale", "weight_orig"),
    "bias": ("bias", "beta", "bias_orig"),
    "mean": ("running_mean", "moving_mean", "_mean"),
    "variance": ("running_var", "moving_variance", "moving_var", "running_variance", "_variance"),
}
_LOOKALIKES = ("InstanceNorm", "EvoNorm")
_INGREDIENTS = ("parametrizations.{}.original", "parametrizations.{}.original0", "{}_g", "{}_u")
"""What stands in a parameter's place under `parametrize`, and under the older weight norm and spectral norm."""


def fallback_epsilon(assume_epsilon: float | None) -> tuple[float, EpsilonSource]:
    """The epsilon of a layer whose file stores none."""
    return (DEFAULT_EPSILON, "assumed") if assume_epsilon is None else (assume_epsilon, "option")


def parameter_keys(weights: Weights, path: str) -> dict[str, str]:
    """The state-dict key of each parameter that the module at `path` has."""
    computed = _computed_names(weights, path)
    return {
        parameter: key
        for parameter, names in _KEYS.items()
        for key in (join(path, name) for name in reversed(names))
        if key in weights.tensors and parameter not in computed
    }


def _computed_names(weights: Weights, path: str) -> dict[str, str]:
    """The attribute of each parameter that the module computes from other tensors."""
    return {
        parameter: name
        for parameter, names in _KEYS.items()
        for name in names
        if any(join(path, ingredient.format(name)) in weights.tensors for ingredient in _INGREDIENTS)
    }


def _roles(weights: Weights, path: str) -> set[str]:
    """The parameters that the module has, whether it stores or computes them."""
    return parameter_keys(weights, path).keys() | _computed_names(weights, path).keys()


def _vectors(weights: Weights, path: str) -> tuple[dict[str, Array], tuple[str, ...]]:
    """The module's parameters, and the names of those that only its code could tell."""
    found = {}
    for parameter, key in parameter_keys(weights, path).items():
        found[parameter] = to_array(weights.tensors[key]).flatten()
        mask = weights.tensors.get(key.removesuffix("orig") + "mask") if key.endswith("_orig") else None
        if mask is not None:  # torch.nn.utils.prune keeps a mask beside the original.
            found[parameter] *= to_array(mask).flatten()
    info, computed = weights.info(path), _computed_names(weights, path)
    for parameter, name in computed.items():
        if is_tensor(value := getattr(info.live, name, None)):
            found[parameter] = to_array(value).flatten()
    return found, tuple(parameter for parameter in computed if parameter not in found)


def unknown_parameters(path: str, layers: Sequence[Layer]) -> tuple[Skipped, ...]:
    """The parameters that cannot be checked without a run. Raises `BndiagError` if that leaves nothing to check."""
    reason = "it is parametrised, so only a run tells its value"
    unknown = [layer for layer in layers if not layer.is_known]
    if unknown and len(unknown) == len(layers):
        raise BndiagError(
            f"{path}: its norms are parametrised, so only a run tells their values; run it, with --factory"
        )
    skipped = []
    for layer in unknown:
        names = [name for name in layer.missing if layer.mode != "batch" or name in ("scale", "bias")]
        skipped.append(Skipped(f"the {' and '.join(names)} of {layer.id}", reason, "statistics"))
    return tuple(skipped)


def extract_layers(weights: Weights, assume_epsilon: float | None) -> tuple[Layer, ...]:
    """Raises ValueError where a layer's parameters contradict each other."""
    paths = list(weights.modules or dict.fromkeys(key.rpartition(".")[0] for key in weights.tensors))
    layers = {path: _layer(weights, path, assume_epsilon) for path in paths if _is_batch_norm(weights, path)}
    producers = _producers(weights, paths, layers)
    parents = {path.rpartition(".")[0] for path in paths if path and not path.endswith("parametrizations")}
    others = {path: _other_norm(weights, path) for path in paths if path not in parents and path not in layers}
    found = (replace(layers[p], producer=producers.get(p)) if p in layers else others.get(p) for p in paths)
    return tuple(filter(None, found))


def _other_norm(weights: Weights, path: str) -> Layer | None:
    """A norm without statistics is guessed from its class until a run confirms it. Bare tensors show no class."""
    info = weights.info(path)
    attribute = next((name for name in EPSILON_NAMES if name in info.attributes), "")
    epsilon = info.attributes.get(attribute, "")
    named = re.search("(?i)(layer|rms|group|instance)_?norm", " ".join(info.classes))
    if not (named and isinstance(epsilon, int | float | None)) or "mean" in _roles(weights, path):
        return None
    kinds: dict[str, Norm] = {
        "layer": LayerNorm(formula=MEAN_SQUARE if info.classes[0].endswith("T5LayerNorm") else USUAL),
        "rms": LayerNorm(formula=MEAN_SQUARE),
        "group": GroupNorm(info.attributes.get("num_groups", 1)),
        "instance": GroupNorm(),
    }
    vectors, unknown = _vectors(weights, path)
    if not are_float_vectors(vectors.values()):
        return None
    form, epsilon = info.classes[0], float(RMS_EPSILON if epsilon is None else epsilon)
    norm = kinds[named[1].lower()]
    layer = layer_without_statistics(path or form, form, norm, epsilon, vectors.get("scale"), vectors.get("bias"))
    return replace(layer, epsilon_name=attribute, is_guessed=True, missing=layer.missing + unknown)


def _is_batch_norm(weights: Weights, path: str) -> bool:
    info = weights.info(path)
    if any(lookalike in name for name in info.classes for lookalike in _LOOKALIKES):
        return False
    if {"mean", "variance"} <= _roles(weights, path):
        return True
    untracked = info.attributes.get("track_running_stats") is False
    return untracked and bool(info.attributes.get("num_features"))


def _layer(weights: Weights, path: str, assume_epsilon: float | None) -> Layer:
    info = weights.info(path)
    kind = info.classes[0] if info.classes else "state dict"
    found, unknown = _vectors(weights, path)
    is_tracked = "mean" in _roles(weights, path)
    first = next(iter(found.values()), None)
    size, dtype = (int(info.attributes["num_features"]), np.dtype("f4")) if first is None else (first.size, first.dtype)
    if not (size and are_float_vectors(found.values())):
        raise ValueError(f"the parameters of batch norm {path} are not float vectors of one length")

    epsilon, epsilon_source = fallback_epsilon(assume_epsilon)
    stored = info.attributes.get("eps", info.attributes.get("epsilon"))
    if isinstance(stored, int | float):
        epsilon, epsilon_source = float(stored), "model"
    frozen = any("Frozen" in name for name in info.classes)
    can_train = not frozen and ("momentum" in info.attributes or "num_batches_tracked" in info.attributes)
    can_train = can_train and join(path, "zero_point") not in weights.tensors  # A quantised layer cannot train.
    mode: Mode = "training" if can_train and info.attributes.get("training") is True else "inference"
    rank = re.search(r"([123])d", " ".join(info.classes))
    return Layer(
        id=path or kind,
        name=path or kind,
        kind=kind,
        epsilon=epsilon,
        epsilon_source=epsilon_source,
        mode=mode if is_tracked else "batch",
        missing=unknown if is_tracked else (*unknown, "mean", "variance"),
        rank=int(rank[1]) + 2 if rank else None,
        frozen=frozen,
        **with_neutrals(found, size, dtype),
    )


def _producers(weights: Weights, paths: list[str], layers: dict[str, Layer]) -> dict[str, Producer]:
    """Pair each layer with the convolution that probably feeds it; weights hold no graph to ask.

    That is the sibling built just before it or, where the file has lost the order, the sibling
    of the matching name. A role such as "norm1" counts only if it fits everywhere, which rules
    out the nets that normalise before they convolve.
    """
    owners = [path for path in paths if join(path, "weight") in weights.tensors or path in layers]
    before = dict(zip(owners[1:], owners, strict=False))
    roles: dict[str, dict[str, Producer | None]] = defaultdict(dict)
    for path, layer in layers.items():
        parent, _, role = path.rpartition(".")
        if weights.ordered:
            other = before.get(path, path)
        else:
            convolution = re.sub("bn|norm", "conv", role.replace("normalization", "convolution"))
            other = join(parent, str(int(role) - 1) if role.isdecimal() else convolution)
        is_sibling = other != path and other.rpartition(".")[0] == parent
        roles[role][path] = _producer(weights, other, layer) if is_sibling else None
    return {
        path: producer
        for role, found in roles.items()
        for path, producer in found.items()
        if producer and (role.isdecimal() or all(found.values()))
    }


def _producer(weights: Weights, path: str, layer: Layer) -> Producer | None:
    tensor = weights.tensors.get(join(path, "weight"))
    if tensor is None or len(tensor.shape) < 2 or is_float8(tensor):  # An fp8 weight has its scale elsewhere.
        return None
    if not is_float(weight := to_array(tensor)):
        return None
    info = weights.info(path)
    peaks = filter_peaks(weight, transposed=info.is_transposed, groups=info.attributes.get("groups", 1))
    return Producer(path, peaks, assumed=True) if peaks.size == layer.channel_count else None
