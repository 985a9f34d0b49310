"""RoiAlign, DeformConv and their like, against onnxruntime."""

import numpy as np
import pytest
import torch

from bndiag.errors import Unsupported
from tests.graphs import Graph
from tests.reading import alarms, scanned
from tests.runtimes.single_nodes import DEVICES, SingleNode, normal

MAPS = normal(2, 4, 9, 11)
INSIDE = np.float32([[0.3, 0.6, 7.2, 5.4], [2.1, 1.3, 9.7, 7.9], [4.2, 3.1, 4.7, 3.3]])
ODD = np.float32([[-6, -5, 4, 3], [8, 6, 19, 15], [40, 40, 50, 50], [3, 3, 3, 3], [0, 0, 11, 9], [-2, -2, 0, 0]])


def regions(boxes, x=MAPS, **options):
    options = {"output_height": 3, "output_width": 2, **options}
    return SingleNode("RoiAlign", x, boxes, np.arange(len(boxes)) % len(x), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "shift"), [(10, None), (16, None), (16, "output_half_pixel"), (19, "half_pixel")])
def test_roi_align(opset, shift, mode, sampling_ratio, device):
    options = {"opset": opset, "coordinate_transformation_mode": shift, "mode": mode, "sampling_ratio": sampling_ratio}
    regions(np.concatenate([INSIDE, ODD]), **options).assert_agrees(device)
    regions(4 * ODD, -np.abs(MAPS), spatial_scale=0.25, **options).assert_agrees(device)
    regions(INSIDE, MAPS[:, :1, :1, :1], **options).assert_agrees(device)


@pytest.mark.parametrize(("shift", "sampling_ratio"), [("half_pixel", 2), ("output_half_pixel", 0)])
def test_boxes_that_are_inside_out(shift, sampling_ratio):
    """onnxruntime refuses them with half_pixel and a ratio of 0."""
    boxes = np.float32([[1, 1, 5, 5], [7, 6, 2, 1], [7, 1, 2, 6]])
    regions(boxes, coordinate_transformation_mode=shift, sampling_ratio=sampling_ratio).assert_agrees()


def test_an_aligned_grid_of_one_row_is_left_to_the_runtime():
    with pytest.raises(Unsupported, match="runtimes differ"):
        SingleNode("AffineGrid", normal(2, 2, 3), [2, 3, 1, 5], opset=20, align_corners=1).exact()


def test_no_boxes():
    regions(np.zeros((0, 4), np.float32)).assert_agrees()


def test_samples_are_counted_and_dropped_as_in_float32():
    """Whole coordinates times 0.1 put many bins at a whole size, and many samples on the edge."""
    corners = np.random.default_rng(0).integers(-4, 20, (3000, 2)) * 5
    sizes = np.random.default_rng(1).integers(1, 12, (3000, 2)) * 10
    single = regions(np.float32(np.hstack([corners, corners + sizes])), spatial_scale=0.1)
    np.testing.assert_allclose(single.exact()[0], single.graph.run(MAPS)[0], atol=2e-5)


def test_a_box_of_absurd_size_is_refused():
    with pytest.raises(Unsupported, match="too large"):
        regions(np.float32([[0, 0, 1e9, np.inf]])).exact()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_has_a_derivative(mode):
    regions(INSIDE, mode=mode).assert_differentiable()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_the_derivative_does_not_keep_every_sample(mode):
    single = regions(np.tile(INSIDE, (10, 1)), normal(1, 256, 9, 11), mode=mode, sampling_ratio=4)
    maps, *others = single.operands
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()), lambda _: None):
        (y,) = single.exact([maps.requires_grad_(), *others])
    assert sum(kept) < 5 * y.numel()


def deformed(kernel=(3, 3), output=(7, 9), reach=1.5, bias=True, mask=True, group=1, offset_group=1, **options):
    points = offset_group * kernel[0] * kernel[1]
    operands = [
        normal(6, 4 // group, *kernel),
        np.float32(np.round(reach * normal(2, 2 * points, *output) * 16) / 16 + options.pop("nudge", 0)),
        normal(6) if bias else "",
        normal(2, points, *output) if mask else "",
    ]
    return SingleNode("DeformConv", MAPS, *operands, group=group, offset_group=offset_group, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"mask": False, "opset": 22},
        {"reach": 0},
        {"reach": 12},
        {"group": 2},
        {"offset_group": 2},
        {"group": 2, "offset_group": 4},
        {"kernel": (1, 1), "output": (9, 11)},
        {"kernel": (2, 3), "output": (5, 10), "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 3]},
    ],
    ids=str,
)
def test_deformable_convolution(options, device):
    deformed(**options).assert_agrees(device)


def test_deformable_convolution_has_a_derivative():
    deformed(group=2, offset_group=2, nudge=0.01).assert_differentiable()  # away from the kinks at whole pixels


@pytest.mark.parametrize("sizes", [(7,), (4, 5, 6)])
def test_without_offsets_it_is_a_convolution_of_any_rank(sizes):
    x, weight = normal(2, 4, *sizes), normal(3, 4, *[2] * len(sizes))
    offsets = np.zeros((2, len(sizes) * 2 ** len(sizes), *(size - 1 for size in sizes)), np.float32)
    SingleNode("DeformConv", x, weight, offsets).assert_agrees(expected=SingleNode("Conv", x, weight).graph.run(x))


OTHERS = {
    "grid": SingleNode("AffineGrid", normal(2, 2, 3), [2, 3, 4, 5], opset=20),
    "grid of one row": SingleNode("AffineGrid", normal(2, 2, 3), [2, 3, 1, 5], opset=20),
    "aligned grid": SingleNode("AffineGrid", normal(2, 3, 4), [2, 1, 3, 4, 5], opset=20, align_corners=1),
    "columns": SingleNode(
        "Col2Im", normal(2, 12, 15), [6, 6], [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 3]
    ),
    "norm of each map": SingleNode("GlobalLpPool", MAPS, p=3),
    "standardised": SingleNode("MeanVarianceNormalization", MAPS),
    "standardised maps": SingleNode("MeanVarianceNormalization", MAPS, axes=[2, 3]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OTHERS)
def test_others_agree_with_onnxruntime(name, device):
    OTHERS[name].assert_agrees(device)
    OTHERS[name].assert_differentiable()


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_blame_passes_through_a_detection_head(tmp_path, backend, count):
    graph = Graph(MAPS.shape, opset=19)
    x = graph.norm(graph.conv("x"))
    offsets = graph.add("Conv", x, normal(18, 4, 1, 1))
    x = graph.add("DeformConv", x, normal(4, 4, 3, 3), offsets, pads=[1] * 4)
    boxes = graph.add("Add", graph.add("ReduceMean", x, [0, 2, 3], keepdims=0), INSIDE[:count])
    pooled = graph.add("RoiAlign", x, boxes, np.arange(count) % 2, output_height=3, output_width=3)
    report = scanned(graph.save(tmp_path, graph.conv(pooled), x), MAPS, backend=backend)
    assert "own result" not in str(report.run.assumptions)
    assert (report.drift.partial, report.drift.explained) == (False, pytest.approx(1, abs=0.02))
    assert report.drift.relative_error < 3e-6
    assert [finding for finding in alarms(report) if finding[0] != "stale-statistics"] == []
