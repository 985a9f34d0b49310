"""How often planted mistakes are named rightly, and wrongly, over random graphs.

Pass `-m slow`. BNDIAG_GRAPHS sets the number of graphs for each kind of reference; `-s` prints what came of them.
"""

import os
from collections import Counter

import onnx
import pytest

import bndiag
from tests.graphs import run_onnx
from tests.porting_mistakes import with_mistakes
from tests.random_graphs import RandomGraph
from tests.references import other_side, worst_error

SEEDS = range(1000, 1000 + int(os.environ.get("BNDIAG_GRAPHS", "12")))
VISIBLE, VISIBLE_BESIDE_A_CAST = 3e-4, 3e-2
TARGETS = {"all": 0.95, "model": 0.95, "some": 0.8, "outputs": 0.8}
"""The share of graphs in which every mistake must be named; from the outputs alone, of those with one mistake."""
MOST_WRONG = 0.005
NO_CAUSES = ("unexplained-drift", "rounding-noise")


def visible(graph):
    return VISIBLE_BESIDE_A_CAST if graph.has_cast else VISIBLE


def planted_pair(seed):
    """Labels alone say too little, so they are left out."""
    graph = RandomGraph(seed)
    last = {node.output[0]: node for node in graph.nodes}
    graph.outputs = [last[output].input[0] if last[output].op_type == "ArgMax" else output for output in graph.outputs]
    graph.nodes = [node for node in graph.nodes if node.op_type != "ArgMax"]
    return with_mistakes(graph, 1 + seed % 3, lambda new, old: worst_error(new, old) > visible(graph))


def is_named(mistake, finding):
    _, rule, steps = mistake
    return finding.rule == rule and (steps is None or not steps.isdisjoint(finding.steps))


def is_repaired(original, port, x, folder, keywords):
    """Whether, by onnxruntime, the file that `fix` writes gives the original's outputs for x."""
    try:
        bndiag.fix(folder / "port.onnx", folder / "fixed.onnx", force=True, **keywords)
    except bndiag.BndiagError:
        return False
    return worst_error(run_onnx(folder / "fixed.onnx", {"x": x}), run_onnx(original.model(), {"x": x})) < visible(port)


def outcome(seed, kind, folder):
    """A cause that was not planted is wrong, unless it makes the port equal to the original on new inputs too."""
    original, port, planted = planted_pair(seed)
    onnx.save(port.model(), folder / "port.onnx")
    keywords = {"device": "cpu", **other_side(original, kind, folder)}
    (report,) = bndiag.compare(folder / "port.onnx", **keywords).models
    assert [skip for skip in report.skipped if skip.what == "the search for causes"] == []
    causes = [finding for finding in report.findings if finding.cause and finding.rule not in NO_CAUSES]
    errors = [finding for finding in causes if finding.severity == "error"]
    if not all(any(is_named(mistake, finding) for mistake in planted) for finding in errors):
        equivalent = is_repaired(original, port, port.floats(16, 3, 8, 8), folder, keywords)
        return "equivalent" if equivalent else "wrong", planted, report
    named = all(any(is_named(mistake, finding) for finding in causes) for mistake in planted)
    if not named and errors and all(finding.rule != "unexplained-drift" for finding in report.findings):
        named = is_repaired(original, port, port.x, folder, keywords)  # one mistake can hide another on these inputs
    return "right" if named else "not all named", planted, report


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.slow
def test_mistakes_are_named(kind, tmp_path):
    """A few graphs cannot show a small share, so one miss is always allowed."""
    counts = Counter()
    for seed in SEEDS:
        found, planted, _ = outcome(seed, kind, tmp_path)
        counts["several" if len(planted) > 1 else "one", found] += 1
    print(kind, *(f"{mistakes}, {found}: {number}" for (mistakes, found), number in sorted(counts.items())), sep="\n  ")
    judged = [found for mistakes, found in counts.elements() if kind in ("all", "model") or mistakes == "one"]
    # Against a model, a mistake may be shown as both sides' steps, without its name from the catalogue.
    named = judged.count("right") + (kind == "model") * judged.count("equivalent")
    assert len(judged) - named <= max(1, (1 - TARGETS[kind]) * len(judged))
    assert counts["one", "wrong"] + counts["several", "wrong"] <= max(1, MOST_WRONG * len(SEEDS))
