"""Published transformers, downloaded by name. Expected counts come from their modules and nodes."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import bndiag
from tests.graphs import run_onnx
from tests.reading import alarms, causes, compared, findings, scanned

pytestmark = pytest.mark.download
SENTENCES = [
    "A norm divides by the spread of its row.",
    "Short.",
    "Padding fills the rest of this batch with zeros, up to the longest sentence in it.",
]
KINDS = {"LayerNorm": "layer_norm", "GroupNorm": "group_norm", "T5LayerNorm": "rms_norm"}


def counted(net):
    return Counter(KINDS[type(module).__name__] for module in net.modules() if type(module).__name__ in KINDS)


def found(report):
    return Counter(norm.kind for norm in report.layers_without_statistics if norm.input_source == "run")


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    path = tmp_path_factory.mktemp("minilm") / "model.onnx"
    onnx.save(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), path)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return path, dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))


def test_minilm_passes_the_gate(minilm):
    (report,) = bndiag.gate(*minilm).models
    assert (report.status, found(report), alarms(report)) == ("passed", {"layer_norm": 13}, [])


@pytest.mark.parametrize(("place", "against_the_output"), [(5, False), (8, True)])
def test_one_changed_epsilon_in_minilm_is_named(minilm, tmp_path, place, against_the_output):
    """Its own epsilon is about 0, where every formula for it computes the same."""
    path, tokens = minilm
    model = onnx.load(path)
    producers = {node.output[0]: node for node in model.graph.node}
    addition = producers[[node for node in model.graph.node if node.op_type == "Sqrt"][place].input[0]]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-3), "planted"))
    addition.input[1] = "planted"
    onnx.save(model, tmp_path / "port.onnx")
    report = compared(
        tmp_path / "port.onnx", tokens, ref={"y": run_onnx(path, tokens)[0]} if against_the_output else path
    )
    ((rule, layer, _),) = causes(report)
    assert (rule, addition.name.startswith(layer)) == ("epsilon-mismatch", True)
    assert report.findings[0].fitted_epsilon == pytest.approx(1e-12, rel=0.02, abs=0)


def test_minilm_in_fp16_gets_no_warning(minilm, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path, tokens = minilm
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), tmp_path / "half.onnx")
    report = compared(tmp_path / "half.onnx", tokens, ref=path)
    assert (report.status, alarms(report)) == ("passed", [])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("google/vit-base-patch16-224", {"pixel_values": (1, 3, 224, 224)}),
        ("openai/whisper-tiny", {"input_features": (1, 80, 3000)}),
        ("facebook/wav2vec2-base-960h", {"input_values": (1, 16000)}),
    ],
)
def test_every_norm_is_found_and_none_is_accused(name, shapes):
    from transformers import AutoModel

    net, random = AutoModel.from_pretrained(name).eval(), np.random.default_rng(0)
    inputs = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    if net.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = np.array([[net.config.decoder_start_token_id, 50259, 50359]])
    report = scanned(net, inputs)
    assert (found(report), alarms(report)) == (counted(net), [])


@pytest.fixture
def t5():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    net = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").eval()
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = dict(
        tokenizer([f"translate English to German: {each}" for each in SENTENCES], padding=True, return_tensors="np")
    )
    inputs["decoder_input_ids"] = np.array([[0, 644, 4598]] * len(SENTENCES))
    return net, inputs


def test_t5_is_sound_in_fp32_and_has_squares_beyond_fp16(t5):
    net, inputs = t5
    report = scanned(net, inputs)
    assert (found(report), alarms(report)) == (counted(net), [])
    assert max(norm.max_square for norm in report.layers_without_statistics) > torch.finfo(torch.float16).max
    assert findings(report, "precision-overflow")


def test_t5_survives_fp16_since_its_norms_compute_in_fp32(t5):
    net, inputs = t5
    (report,) = bndiag.gate(net.half(), inputs).models
    print(report.run.device, report.drift.relative_error)
    assert (report.status, found(report), alarms(report)) == ("passed", counted(net), [])
