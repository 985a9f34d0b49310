"""A quantiser's defaults take in the attention mask, and the scores that it is added to."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import bndiag
from tests.attending import INPUTS, MASK, Attending, exported
from tests.explain.quantization.nets import Files, X, graph
from tests.graphs import run_onnx
from tests.reading import causes, compared, scanned

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FILLS = [-np.inf, float(np.finfo("f").min), -1e4]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([INPUTS])

    def get_next(self):
        return next(self._batches, None)


def files(tmp_path, fill, **options):
    original = exported(Attending(fill), tmp_path / "model.onnx")
    quantization.quantize_static(original, path := tmp_path / "int8.onnx", Calibration(), **options)
    return path, original


def drift(path, original):
    (found,), (expected,) = (run_onnx(each, INPUTS) for each in (path, original))
    return np.linalg.norm((found - expected)[MASK > 0]) / np.linalg.norm(expected[MASK > 0])


@pytest.mark.parametrize("fill", FILLS)
def test_the_mask_is_named(tmp_path, fill):
    path, original = files(tmp_path, fill)
    assert drift(path, original) > 0.15
    for report in (compared(path, INPUTS, ref=original), scanned(path, INPUTS)):
        assert [(rule, cause) for rule, _, cause in causes(report)] == [("quantization-error", "mask")]
        assert "/Add" in report.findings[0].steps
        assert report.tensors[0].step in report.findings[0].steps


def test_a_scale_of_inf_is_named_on_inputs_without_padding(tmp_path):
    path, original = files(tmp_path, -np.inf)
    report = compared(path, INPUTS | {"attention_mask": np.ones_like(MASK)}, ref=original)
    assert [cause for _, _, cause in causes(report)] == ["invalid-scale"]


def test_excluding_its_steps_cures_it(tmp_path):
    path, original = files(tmp_path, -np.inf)
    steps = compared(path, INPUTS, ref=original).findings[0].steps
    path, original = files(tmp_path, -np.inf, nodes_to_exclude=[*steps, "/Softmax"])
    assert causes(compared(path, INPUTS, ref=original)) == []


@pytest.mark.parametrize("fill", FILLS)
def test_fix_puts_it_in_float(tmp_path, fill):
    path, original = files(tmp_path, fill)
    (report,) = bndiag.fix(path, fixed := tmp_path / "fixed.onnx", INPUTS, ref=original, device="cpu").models
    assert len(report.repair.mixed_precision.in_float) <= 3
    assert drift(fixed, original) < 0.15


@pytest.mark.parametrize("scale", [0, np.inf, np.nan])
def test_an_invalid_scale_is_no_mask(tmp_path, scale):
    original = Files.of(graph(), tmp_path)
    model = onnx.load(original.quantized())
    (tensor,) = (weight for weight in model.graph.initializer if weight.name == "x_scale")
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(scale, np.float32), tensor.name))
    onnx.save(model, path := tmp_path / "broken.onnx")
    assert causes(compared(path, X, ref=original.folded)) == [("quantization-error", "x", "invalid-scale")]
