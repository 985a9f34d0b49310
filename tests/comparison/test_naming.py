"""How often planted mistakes are named rightly, and wrongly, over random graphs.

BNDIAG_GRAPHS sets the number of graphs for each kind of reference; `-s` prints what came of them.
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


def visible(graph):
    return VISIBLE_BESIDE_A_CAST if graph.has_cast else VISIBLE


def planted_pair(seed):
    """Labels alone say too little, so they are left out."""
    graph = RandomGraph(seed)
    last = {each.output[0]: each for each in graph.nodes}
    graph.outputs = [last[each].input[0] if last[each].op_type == "ArgMax" else each for each in graph.outputs]
    graph.nodes = [each for each in graph.nodes if each.op_type != "ArgMax"]
    return with_mistakes(graph, 1 + seed % 3, lambda new, old: worst_error(new, old) > visible(graph))


def is_named(mistake, finding):
    _, rule, steps = mistake
    return finding.rule == rule and (steps is None or not steps.isdisjoint(finding.steps))


def outcome(seed, kind, folder):
    """It is wrong if any error names a cause that was not planted."""
    original, port, planted = planted_pair(seed)
    onnx.save(port.model(), folder / "port.onnx")
    keywords = {"device": "cpu", **other_side(original, kind, folder)}
    (report,) = bndiag.compare(folder / "port.onnx", **keywords).models
    assert [each for each in report.skipped if each.what == "the search for causes"] == []
    causes = [
        each for each in report.findings if each.cause and each.rule not in ("unexplained-drift", "rounding-noise")
    ]
    errors = [each for each in causes if each.severity == "error"]
    if not all(any(is_named(mistake, each) for mistake in planted) for each in errors):
        return "wrong", planted, report
    named = all(any(is_named(mistake, each) for each in causes) for mistake in planted)
    if not named and errors and all(each.rule != "unexplained-drift" for each in report.findings):
        bndiag.fix(folder / "port.onnx", folder / "fixed.onnx", force=True, **keywords)  # one mistake can undo another
        named = worst_error(run_onnx(folder / "fixed.onnx", {"x": port.x}), original.deployed()) < visible(port)
    return "right" if named else "not all named", planted, report


@pytest.mark.parametrize("kind", TARGETS)
def test_mistakes_are_named(kind, tmp_path):
    counts = Counter()
    for seed in SEEDS:
        found, planted, _ = outcome(seed, kind, tmp_path)
        counts[min(len(planted), 2), found] += 1
    print(
        kind,
        *(f"{'several' if number > 1 else 'one'}, {found}: {n}" for (number, found), n in sorted(counts.items())),
        sep="\n  ",
    )
    judged = [found for number, found in counts.elements() if kind in ("all", "model") or number == 1]
    assert judged.count("right") >= TARGETS[kind] * len(judged)
    assert counts[1, "wrong"] + counts[2, "wrong"] <= MOST_WRONG * len(SEEDS)
