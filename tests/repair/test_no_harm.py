"""Whatever `fix` writes is no further from the truth than its input, on inputs and sizes that it never saw.

onnxruntime and torch are the judges. BNDIAG_GRAPHS sets the number of graphs; `-s` prints what came of them.
"""

import copy
import os
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bndiag
from bndiag import BndiagError
from tests.graphs import run_onnx
from tests.nets import batch, randomized
from tests.porting_mistakes import with_mistakes
from tests.random_graphs import FAULTS, RandomGraph, change_layer, with_faults
from tests.references import error, other_side, worst_error

QUICK = int(os.environ.get("BNDIAG_GRAPHS", "2"))
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(max(QUICK, 48))]
REFERENCES = ["model", "all", "some", "outputs", "anonymous", "channel-last", "folder", "bndiag dump"]
TORCH_REFERENCES = ["live", "state dict", "traced", "weights alone", "source", "outputs"]
UNSEEN_SIZES = (6, 7, 8, 11, 12)
"""`fix` is given 8, and derives 4 and 9. Frozen constants are those of 6 or 12."""
TOLERANCE, WITH_A_CAST = 1e-4, 1e-2
COUNTS = Counter()


@pytest.fixture(scope="module", autouse=True)
def _counts():
    yield
    print("", *(f"{key}: {number}" for key, number in sorted(COUNTS.items())), sep="\n")


def make_fragile(graph):
    """A layer gets a channel that cancels, or one that fp16 cannot hold."""
    node = graph.pick([node for node in graph.nodes if node.op_type == "BatchNormalization"])
    source = next(step for step in graph.nodes if step.output[0] == node.input[0])
    first = np.float32(np.arange(graph.weights[node.input[1]].size) == 0)
    if graph.pick([True, False]):
        graph.insert_after(source, "Add", 300 * first[:, None, None])
        graph.weights[node.input[3]] = graph.weights[node.input[3]] + 300 * first
    else:
        graph.insert_after(source, "Mul", 1 + 999 * first[:, None, None])
        graph.weights[node.input[3]] = graph.weights[node.input[3]] * (1 + 999 * first)
        graph.weights[node.input[4]] = graph.weights[node.input[4]] * (1 + 999 * first) ** 2


def with_frozen_size(graph):
    """The original divides by its input's height over 8. Its port has the number from a trace at another size."""
    original, port = copy.deepcopy(graph), copy.deepcopy(graph)
    place = graph.pick([at for at, node in enumerate(graph.nodes) if node.op_type in ("Conv", "BatchNormalization")])
    height = original.add("Cast", original.add("Shape", "x", start=2, end=3), to=onnx.TensorProto.FLOAT)
    divisor = original.add("Div", height, np.float32(8))
    original.nodes = original.nodes[-3:] + original.nodes[:-3]
    original.insert_after(original.nodes[place + 3], "Div", divisor)
    port.insert_after(port.nodes[place], "Div", np.float32([graph.pick([6, 12]) / 8]))
    return original, port


def faulty_pair(seed):
    graph = RandomGraph(seed)
    graph.x = graph.floats(graph.pick([1, 2, 3, 6]), 3, 8, 8)
    graph.inputs[0] = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ("n", 3, "height", "width"))
    kind, count = graph.pick(["mistakes", "mistakes", "faults", "layers", "frozen"]), graph.pick([1, 1, 2, 3])
    if kind == "mistakes":
        original, port, _ = with_mistakes(graph, count, lambda new, old: worst_error(new, old) > TOLERANCE)
        return original, with_faults(port, graph.pick([0, 0, 1]))[0]
    if kind == "frozen":
        original, port = with_frozen_size(graph)
        return original, with_faults(port, count - 1)[0]
    return graph, with_faults(graph, count, FAULTS if kind == "faults" else [change_layer, make_fragile])[0]


def fixed_or_refused(folder, **keywords):
    try:
        (report,) = bndiag.fix(folder / "port.onnx", folder / "fixed.onnx", device="cpu", **keywords).models
    except BndiagError:
        COUNTS["nothing written"] += 1
        assert not (folder / "fixed.onnx").exists()
        return None
    COUNTS[f"{'changed' if report.repair.changes else 'unchanged'}, {report.status}"] += 1
    onnx.checker.check_model(folder / "fixed.onnx", full_check=True)
    return report


def assert_no_worse(folder, x, expected, tolerance):
    before, after = (run_onnx(folder / name, {"x": x}) for name in ("port.onnx", "fixed.onnx"))
    assert len(after) == len(before)
    for old, new, truth in zip(before, after, expected, strict=False):
        assert error(new, truth) <= error(old, truth) + tolerance, x.shape


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, tmp_path):
    original, port = faulty_pair(seed)
    onnx.save(port.model(), tmp_path / "port.onnx")
    if not fixed_or_refused(tmp_path, **other_side(original, REFERENCES[seed % len(REFERENCES)], tmp_path)):
        return
    for size in UNSEEN_SIZES:
        x = original.floats(32, 3, size, size)
        try:
            expected, _ = (run_onnx(each.model(), {"x": x}) for each in (original, port))
        except Exception:  # One of the two does not take this size.
            continue
        assert_no_worse(tmp_path, x, expected, WITH_A_CAST if original.has_cast else TOLERANCE)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6, eps=1e-2), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU())
        self.down = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.InstanceNorm2d(8, affine=True, track_running_stats=True))
        self.head, self.repeats, self.area = nn.Linear(8, 5), 1, None
        randomized(self)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(self.repeats):
            x = x + self.block(x)
        x = self.down(x).relu()
        return self.head(x.sum((2, 3)) / (self.area or x.shape[2] * x.shape[3]))


TORCH_FAULTS = [
    lambda net: setattr(net.stem[1], "eps", 1e-5),
    lambda net: setattr(net.block[1], "eps", 0.1),
    lambda net: net.stem.__setitem__(2, nn.LeakyReLU(0.1)),
    lambda net: net.block.__setitem__(1, nn.Identity()),
    lambda net: setattr(net.block[0], "padding_mode", "reflect"),
    lambda net: net.block[0].weight.data.normal_(0, 0.1),
    lambda net: net.block[1].running_var.sqrt_(),
    lambda net: net.down[1].running_mean.zero_(),
    lambda net: setattr(net, "repeats", 2),
    lambda net: setattr(net, "area", 36),
    lambda net: None,
]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@torch.no_grad()
def test_exported_modules(seed, tmp_path):
    torch.manual_seed(seed)
    random, original, port, x = np.random.default_rng(seed), Net(), Net(), batch(4, seed=seed)
    for at in sorted(random.choice(len(TORCH_FAULTS), random.integers(1, 3), replace=False), reverse=True):
        TORCH_FAULTS[at](port)
    shapes = ({0: "n", 2: "height", 3: "width"},)
    torch.onnx.export(port.eval(), (x,), tmp_path / "port.onnx", dynamic_shapes=shapes, verbose=False)
    torch.save(original.state_dict(), weights := tmp_path / "net.pt")
    torch.jit.trace(original, x).save(tmp_path / "traced.pt")
    keywords = {
        "live": {"ref": original},
        "state dict": {"ref": weights, "ref_factory": f"{__name__}:Net"},
        "traced": {"ref": tmp_path / "traced.pt", "trust": True},
        "weights alone": {"ref": weights},
        "source": {"source": weights},
        "outputs": {"ref": {"x": x, "output": original(x)}},
    }
    if fixed_or_refused(tmp_path, inputs=x, **keywords[TORCH_REFERENCES[seed % len(TORCH_REFERENCES)]]):
        for size in UNSEEN_SIZES:
            unseen = batch(32, (3, size, size), seed=1000 + seed)
            assert_no_worse(tmp_path, unseen.numpy(), [original(unseen).numpy()], TOLERANCE)
