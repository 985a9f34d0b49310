"""Running a program's steps in float64."""

from collections.abc import Callable, Collection, Mapping, Sequence

from bndiag.exact.spilling import evict
from bndiag.graph.steps import Step
from bndiag.runtimes.program import Program, Value, is_float, widen

Visitor = Callable[[Step, Mapping[str, Value], dict[str, Value]], None]
"""Called after each step with the values so far and the step's results, which it may replace."""


def operands(program: Program, step: Step, values: Mapping[str, Value]) -> list[Value]:
    """The step's inputs in float64: from `values`, or else the program's constants."""
    return [widen(values[name]) if name in values else program.constant(name) for name in step.inputs]


def exact_results(program: Program, step: Step, values: Mapping[str, Value]) -> dict[str, Value]:
    return dict(zip(step.outputs, program.exact(step, operands(program, step, values)), strict=False))


def borrowed(step: Step, actual: Mapping[str, Value]) -> dict[str, Value]:
    """The step's outputs that the exact run takes from the actual one."""
    if not step.given and step.role != "ranking":
        return {}
    names = (name for name in step.outputs if name in actual)
    return {name: widen(actual[name]) for name in names if step.given or not is_float(actual[name])}


def exact_run(
    program: Program,
    steps: Sequence[Step],
    actual: Mapping[str, Value],
    keep: Collection[str],
    visit: Visitor | None = None,
    known: Mapping[str, Value] | None = None,
) -> dict[str, Value]:
    """The values in `keep`. Every other one is freed after its last use; a layer's input lasts to its end.

    `known` holds the values that steps left out of `steps` would have given.
    """
    layer_inputs = program.layer_inputs
    last_use = {name: step.name for step in steps for name in (*step.inputs, layer_inputs.get(step.name))}
    values = {name: widen(value) for name, value in program.inputs.items()} | dict(known or {})
    for step in steps:
        evict()
        results = borrowed(step, actual)
        if not step.given:
            results = exact_results(program, step, values) | results
            if visit:
                visit(step, values, results)
        values.update(results)
        for name in {*step.inputs, *results, layer_inputs.get(step.name, "")}:
            if name not in keep and last_use.get(name, step.name) == step.name:
                values.pop(name, None)
    return values
