"""Whether an integer output follows from the scores before it."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bndiag.exact.exact_run import exact_results
from bndiag.explain.rounding.substitution import Bench
from bndiag.graph.steps import Step
from bndiag.measures.error_sums import peak
from bndiag.runtimes.program import Value

_DECIDING = (
    "argmax", "argmin", "max", "min", "greater", "greaterorequal", "less", "lessorequal", "gt", "ge", "lt", "le",
)  # fmt: skip
"""Operators that turn scores into labels, each label by itself."""
_CLEAR_LEAD, _SHAKES = 16, 4
"""A label is clear if it stays when its scores move by this multiple of their largest error, so often in each way."""
_FEW_LABELS = 0.01
"""Of very many near ties, some pass for clear."""


@torch.no_grad()
def wrong_labels(bench: Bench, value: str, runs: Sequence[Mapping[str, Value]], tolerance: float) -> int:
    """How many labels of an integer output, in the last of the runs, no rounding of their scores can explain."""
    program, steps, scores = bench.program, list[Step](), value
    while scores not in bench.exact:
        step = program.graph.computing.get(scores)
        if step is None or not (step.role == "view" or step.op.lower() in _DECIDING):
            return 0
        steps, scores = [step, *steps], step.inputs[0]
    if not steps or steps[0].role == "view":  # a cast, which is undefined out of range
        return 0
    exact, labels = bench.exact[scores], runs[-1][value]
    others = {name for step in steps for name in step.inputs[1:]}
    varies = any(name in program.graph.computing or name in program.inputs for name in others)
    if varies or any(term.padding for term in bench.terms if term.value == scores):
        return 0

    def decide(x: Tensor) -> Tensor:
        values = {**runs[0], scores: x}
        for step in steps:
            values |= exact_results(program, step, values)
        return values[value]

    expected = decide(exact)
    if expected.shape != labels.shape:
        return labels.numel() or expected.numel()
    wrong = labels.to(expected.device) != expected
    if not wrong.any():
        return 0
    seen = [each[scores] for each in runs if scores in each and each[scores].shape == exact.shape]
    if any(each.isnan().any() for each in (exact, *seen)):
        return 0
    error = max((peak((each - exact).nan_to_num(0)) for each in seen), default=0.0)
    size = _CLEAR_LEAD * error + tolerance * (peak(exact.nan_to_num(0, 0, 0)) or 1)
    if not math.isfinite(size):
        return 0
    random = torch.Generator().manual_seed(0)
    for _ in range(_SHAKES):
        noise = size * torch.randn(exact.shape, generator=random, dtype=torch.float64).to(exact.device)
        wrong &= (decide(exact + noise) == expected) & (decide(exact - noise) == expected)
    return int(wrong.sum()) if wrong.sum() > _FEW_LABELS * wrong.numel() else 0
