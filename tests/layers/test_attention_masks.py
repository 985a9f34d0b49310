"""A mask's fill values, in a model that is converted to fp16 or masks other entries."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.attending import INPUTS, Attending, exported
from tests.reading import alarms, causes, compared


@pytest.mark.parametrize("fill", [-np.inf, float(np.finfo("f").min), -1e4])
def test_a_sound_conversion_raises_no_alarm(tmp_path, fill):
    original = exported(Attending(fill), tmp_path / "model.onnx")
    onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=True), half := tmp_path / "half.onnx")
    report = compared(half, INPUTS, ref=original)
    assert (report.status, alarms(report)) == ("passed", [])
    assert not any(pair.transposed for pair in report.comparisons[0].pairs)
    assert report.comparisons[0].unmatched == ()


@pytest.mark.parametrize("fill", [-np.inf, -1e4])
@pytest.mark.parametrize("masks_more", [True, False])
def test_another_mask_is_placed_and_is_no_activation(tmp_path, fill, masks_more):
    model = exported(Attending(fill, causal=masks_more), tmp_path / "model.onnx")
    reference = exported(Attending(fill, causal=not masks_more), tmp_path / "reference.onnx")
    ((rule, step, _),) = causes(compared(model, INPUTS, ref=reference))
    assert (rule, step.partition("_")[0] in ("/Where", "/And")) == ("graph-mismatch", True)


def test_a_smaller_fill_that_masks_as_well_raises_no_alarm(tmp_path):
    model, reference = exported(Attending(-100.0), tmp_path / "a.onnx"), exported(Attending(), tmp_path / "b.onnx")
    assert alarms(compared(model, INPUTS, ref=reference)) == []
