"""The exact operators against the ONNX standard's own cases. docs/operators.md gives the counts."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

from bndiag.errors import Unsupported
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import reads
from bndiag.runtimes.onnx.interpreter import Interpreter
from bndiag.runtimes.onnx.operators import NEWEST_OPSET, OPERATORS

# The cases that may be refused, by the reason given. A refusal is reported to the user; a wrong result is not.
REFUSALS = re.compile(r"the type \w+ is not covered|not implemented for 'UInt|is random|Optional|Scan \(opset 8\)")
DIFFERENT = {
    # Counts what ceil mode adds as padding; onnxruntime and torch do not (see test_operators.py).
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # A value on a tie between two levels, which only float32's rounding of the scale breaks.
    "test_dynamicquantizelinear",
}
if Version(onnx.__version__) < Version("1.24"):  # which corrected them
    DIFFERENT |= {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}
    DIFFERENT.add("test_maxunpool_export_with_output_shape")


def as_array(value):
    if isinstance(value, list):
        return [as_array(each) for each in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def matches(result, expected, rtol):
    if isinstance(expected, list):
        return len(result) == len(expected) and all(matches(*pair, rtol) for pair in zip(result, expected, strict=True))
    if result.is_floating_point():  # the exact run does not round to the case's dtype
        rtol = max(rtol, 1e-2) if expected.itemsize == 2 else rtol
    elif str(result.dtype) != f"torch.{expected.dtype.name}":
        return False
    values = result.cpu().numpy().astype(float)
    return values.shape == expected.shape and np.allclose(values, expected.astype(float), rtol, 1e-6, equal_nan=True)


def outcome(case, device):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    source = OnnxSource(case.model, Path(), case.model.opset_import[0].version)
    interpreter = Interpreter(source, torch.device(device), torch.float64, exact=True)

    def tensor(value):
        return [tensor(each) for each in value] if isinstance(value, list) else interpreter.tensor(value)

    try:
        values = {declared.name: tensor(as_array(value)) for declared, value in zip(graph.input, inputs, strict=True)}
        results = interpreter.node(graph.node[0], [values[name] for name in reads(graph.node[0])])
    except Unsupported as reason:
        return "refused" if REFUSALS.search(str(reason)) else f"failed: {reason}"
    return "passed" if matches(results, as_array(list(outputs)), case.rtol) else "different"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    single = [each for each in found if len(each.model.graph.node) == 1 and "_expanded" not in each.name]
    known = [each for each in single if each.model.opset_import[0].version <= NEWEST_OPSET]
    return [each for each in known if each.model.graph.node[0].op_type in OPERATORS]


def test_no_case_fails_for_an_unknown_reason(cases):
    outcomes = {case.name: outcome(case, "cpu") for case in cases}
    wrong = {name: each for name, each in outcomes.items() if each not in ("passed", "refused")}
    assert {name: each for name, each in wrong.items() if name not in DIFFERENT} == {}
    passed = sum(each == "passed" for each in outcomes.values())
    assert passed > 0.8 * len(cases)
    print(f"onnx {onnx.__version__}: {passed} of {len(cases)} pass, {len(wrong)} differ, {len(OPERATORS)} operators")


@pytest.mark.gpu
def test_float_cases_pass_on_a_gpu_too(cases):
    floats = [case for case in cases if case.model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    outcomes = {case.name: outcome(case, "cuda") for case in floats if outcome(case, "cpu") == "passed"}
    assert {name: each for name, each in outcomes.items() if each != "passed"} == {}
