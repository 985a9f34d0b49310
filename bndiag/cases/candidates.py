"""The feeds to try for a model."""

import math
from contextlib import suppress
from dataclasses import replace

from torch import Tensor
from torch.utils._pytree import tree_leaves

from bndiag.cases.feed import Feed
from bndiag.cases.given import given_feed
from bndiag.cases.random_inputs import random_feeds
from bndiag.cases.sources import array_names, array_source, input_sources
from bndiag.errors import BndiagError
from bndiag.formats.pytorch.weights import is_tensor
from bndiag.graph.model import Model
from bndiag.options.settings import Settings
from bndiag.runtimes.pytorch.module_calls import Call
from bndiag.support.wording import some, spell_shape


def candidate_feeds(model: Model, inputs: object, settings: Settings) -> list[Feed]:
    """Readings of the inputs to try in turn, since only a run tells whether a guessed shape works."""
    if inputs is None:
        return random_feeds(model, settings)
    sources = input_sources(model, inputs, settings.image)
    if sources is None:
        feeds = [_call_feed(Call.of_inputs(model, inputs))]
        if is_tensor(inputs) and len(model.inputs) == 1:  # it may be channel-last, or lack its batch axis
            with suppress(BndiagError):
                feeds.append(given_feed(model.inputs, [array_source("", inputs)], settings))
        return feeds
    specs = model.inputs_for(array_names(sources)) if model.optional_inputs else model.inputs
    if not specs[0].guessed:
        return [given_feed(specs, sources, settings)]
    as_they_are = given_feed([replace(spec, shape=None) for spec in specs], sources, settings)
    try:
        fitted = given_feed(specs, sources, settings)
    except BndiagError:
        return [as_they_are]
    return [fitted, as_they_are] if fitted.left_out == as_they_are.left_out else [as_they_are]


def _call_feed(call: Call) -> Feed:
    tensors = [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)]
    if not tensors:
        raise BndiagError("the inputs hold no tensor; pass a tensor, or a tuple or dict of them")
    if not all(map(_is_usable, tensors)):
        raise BndiagError("the inputs hold NaN or Inf; pass finite ones")
    samples = len(tensors[0]) if tensors[0].ndim > 1 else 1
    shapes = some(spell_shape(tensor.shape) for tensor in tensors)
    return Feed("given", f"given, {shapes}", samples, lambda _: iter([(call, samples)]))


def _is_usable(tensor: Tensor) -> bool:
    """A mask may hold -Inf."""
    return bool((tensor.isfinite() | (tensor == -math.inf)).all())
