import os
from importlib.util import find_spec

import numpy as np
import pytest

import bndiag
from bndiag.formats.originals.openvino_ir import import_library
from tests.graphs import chain, images, make_constant, with_epsilon
from tests.reading import alarms, causes, compared, scanned, skipped_text

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="needs the extra openvino")
X, ON_OPENVINO = images(4), {"backend": "openvino", "precision": "fp32"}


def compiled(path, hint):
    return import_library().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": hint} if hint else {})


def converted(path, half=False):
    openvino = import_library()
    openvino.save_model(openvino.convert_model(path), path.with_suffix(".xml"), compress_to_fp16=half)
    return path.with_suffix(".xml")


def test_every_layer_is_measured_and_the_drift_is_openvinos_own(tmp_path):
    graph = make_constant(chain(), 1)
    path = graph.save(tmp_path)
    report = scanned(path, X, **ON_OPENVINO)
    assert (report.run.backend, skipped_text(report), os.environ["OPENVINO_TELEMETRY_OPTOUT"]) == ("openvino", "", "1")
    assert all(layer.input_source == "run" and layer.share is not None for layer in report.layers)
    graph.weights["conv1.bias"][1] = graph.weights["bn1.mean"][1] = 0  # the same function, without the cancellation
    (sound,) = graph.run(X)
    expected = np.linalg.norm(compiled(path, "f32")(X)[0] - sound) / np.linalg.norm(sound)
    assert report.drift.outputs[0].deployed_error == pytest.approx(expected, rel=0.01, abs=1e-6)
    assert (causes(report), report.drift.substitutions[0].confirmed) == ([("cancellation", "bn1", None)], True)


@pytest.mark.parametrize(("asked", "hint"), [(None, None), ("bf16", "bf16"), ("fp16", "f16")])
def test_the_precision_is_the_one_that_really_ran(tmp_path, asked, hint):
    path = chain().save(tmp_path)
    chosen = compiled(path, hint).get_property("INFERENCE_PRECISION_HINT").get_type_name()
    chosen = {"f32": "fp32", "f16": "fp16"}.get(chosen, chosen)
    run = scanned(path, X, backend="openvino", precision=asked).run
    if asked and chosen == "fp32":
        assert (run.backend, run.precision, "computes in fp32" in run.assumptions[0]) == ("torch", asked, True)
    else:
        assert (run.backend, run.precision) == ("openvino", chosen)


def test_a_converted_file_is_judged(tmp_path, cli):
    path = chain().save(tmp_path)
    sound = compared(path, X, actual=converted(path))
    if any("chose to compute" in note for note in sound.run.assumptions):
        pytest.skip("this CPU computes in a narrower precision")
    assert (sound.status, alarms(sound)) == ("passed", [])
    wrong = compared(path, X, actual=converted(with_epsilon(chain(), 0.01).save(tmp_path / "other.onnx")))
    assert (wrong.status, wrong.findings[0].rule, wrong.findings[0].fitted_epsilon) == (
        "failed",
        "epsilon-mismatch",
        0.01,
    )
    half = compared(path, X, actual=converted(path, half=True))
    assert (half.status, [finding.rule for finding in half.findings if finding.cause in ("fp16", "tf32")]) == (
        "failed",
        ["rounding-noise"],
    )


def test_a_converted_file_is_no_model_and_needs_its_weights(tmp_path, cli):
    path = chain().save(tmp_path)
    xml = converted(path)
    cli("scan", xml).assert_refused("--ref")
    xml.with_suffix(".bin").unlink()
    cli("compare", path, "--actual", xml).assert_refused(".bin")


def test_it_is_probed():
    probes = [probe for probe in bndiag.probe(backend="openvino").probes if probe.direction == "forward"]
    plain = [probe for probe in probes if (probe.name, probe.mode) == ("matrix", "inference")]
    assert {each.status for each in plain if each.dtype == "float32"} == {"pass"}
    assert {each.note for each in plain if each.dtype == "float64"} == {"openvino computes fp64 in fp32"}


def test_an_output_that_is_given_twice_is_one(tmp_path):
    path = chain().save(tmp_path / "model.onnx", "head_out", "relu0_out", "head_out")
    assert compared(path, X, actual=converted(path), tolerance=0.1).status == "passed"
