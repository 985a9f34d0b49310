"""A model whose outputs feed its inputs, such as a cache of keys and values, and the inputs of its next step."""

import re
from collections.abc import Mapping

import numpy as np

from bndiag.numerics.formats import Array, is_float

_BEFORE_OR_AFTER = re.compile(r"past_key_values?|present_key_values?|past|present|prev(ious)?|next|new|updated|in|out")
_LAST = re.compile(r"(?<=state)n$|(?<=^[hc])[n0]$")
"""As in stateN, or in h0 and hn."""


def is_cache(name: str) -> bool:
    return re.match(r"past|.*cache", name.lower()) is not None


def _stem(name: str) -> str:
    words = re.findall(r"(?:past|present)_key_values?|[a-z0-9]+", name.lower().removesuffix(":0"))
    return _LAST.sub("", ".".join(word for word in words if not _BEFORE_OR_AFTER.fullmatch(word)))


def state_of(inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, str]:
    """The output that feeds each such input: it is named so, and has its shape but for one axis that has grown."""
    found, by_stem = {}, {_stem(name): name for name in outputs}
    for name, x in inputs.items():
        y = outputs.get(label := by_stem.get(_stem(name), ""))
        if y is not None and is_float(x) and is_float(y) and x.ndim == y.ndim and (_stem(name) or is_cache(name)):
            growth = [after - before for before, after in zip(x.shape, y.shape, strict=True) if after != before]
            if len(growth) <= 1 and min(growth, default=0) >= 0:
                found[name] = label
    return found if len(found) < len(inputs) else {}


def next_inputs(
    inputs: Mapping[str, Array], fed: Mapping[str, Array], given: Mapping[str, Array], step: int
) -> dict[str, Array]:
    """`fed` is the state after the last `inputs`. The rest is made from those `given` for the first step.

    A state that grows is a cache, which then gets one token at a time.
    """
    pairs = ((a, b) for name, y in fed.items() for a, b in zip(inputs[name].shape, y.shape, strict=True))
    before, after = next(((a, b) for a, b in pairs if a != b), (0, 0))
    found = dict(fed)
    for name, x in ((name, x) for name, x in inputs.items() if name not in fed):
        is_position = "position" in name.lower() and x.ndim and not is_float(x)
        if after and "mask" in name.lower() and x.ndim == 2 and x.shape[1] == after:
            found[name] = np.concatenate([x, np.ones_like(x[:, :1])], 1)
        elif is_position:
            found[name] = x[..., -1:] + 1 if after else x + x.shape[-1]
        elif after and x.ndim > 1 and x.shape[1] == after - before:
            found[name] = given[name][:, [step % given[name].shape[1]]]
        else:
            found[name] = np.roll(x, 1 + x.shape[-1] // 3, -1) if x.ndim > 1 and is_float(x) else x
    return {name: found[name] for name in inputs}
