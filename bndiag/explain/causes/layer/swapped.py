"""The four vectors in another order."""

import itertools
from dataclasses import replace

from bndiag.explain.causes.variant import Variant
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters


def _moves(order: tuple[str, ...]) -> dict[str, str]:
    return {name: source for name, source in zip(PARAMETER_NAMES, order, strict=True) if name != source}


def _read_in(order: tuple[str, ...]) -> Variant:
    moves = _moves(order)

    def change(parameters: Parameters, _: float) -> Parameters:
        return replace(parameters, **{name: getattr(parameters, source) for name, source in moves.items()})

    how = f"has {' and '.join(moves)} swapped" if len(moves) == 2 else f"reads the parameters as {', '.join(order)}"
    return Variant("swapped", how, change)


_ORDERS = sorted(filter(_moves, itertools.permutations(PARAMETER_NAMES)), key=lambda order: len(_moves(order)))
VARIANTS = tuple(map(_read_in, _ORDERS))
