"""`save_pretrained` folders of small models that are built here, against their exports."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image

import bndiag
from tests.reading import causes, compared

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "film", "indeed"]
TEXTS = ["a fine film indeed", "dull"]
TOKENS = {"input_ids": torch.randint(10, (2, 5)), "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}


class Only(torch.nn.Module):
    """An export takes tensors by place, and gives one output."""

    def __init__(self, net, names):
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *inputs):
        return self.net(**dict(zip(self.names, inputs, strict=True)))[0]


def export(net, inputs, path, output="logits", axes=(0, 1)):
    names = {"input_names": list(inputs), "output_names": [output]}
    open_axes = {name: {axis: f"axis{axis}" for axis in axes} for name in inputs}
    torch.onnx.export(
        Only(net, list(inputs)).eval(), (*inputs.values(),), path, dynamo=False, dynamic_axes=open_axes, **names
    )
    return path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    net, folder = transformers.BertForSequenceClassification(config).eval(), tmp_path_factory.mktemp("bert")
    net.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return net, folder


def test_an_export_passes_on_texts_and_a_fault_is_named(bert, tmp_path, cli):
    net, folder = bert
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    result = cli(
        "compare", export(net, TOKENS, tmp_path / "net.onnx"), "--ref", folder, "--text", tmp_path / "texts.txt"
    )
    assert (result.status, "2 samples: input_ids 2x6, attention_mask 2x6" in result.words) == (0, True)
    (wrong := copy.deepcopy(net)).bert.encoder.layer[1].output.LayerNorm.eps = 0.5
    report = compared(export(wrong, TOKENS, tmp_path / "wrong.onnx"), ref=folder, text=TEXTS)
    assert [(rule, "layer.1/output/LayerNorm" in layer) for rule, layer, _ in causes(report)] == [
        ("epsilon-mismatch", True)
    ]


def test_it_is_a_model_and_needs_no_inputs(bert, tmp_path):
    net, folder = bert
    assert len(bndiag.scan(folder).models[0].layers_without_statistics) == 5
    assert compared(folder, ref=export(net, TOKENS, tmp_path / "net.onnx"), text=TEXTS).status == "passed"
    assert compared(tmp_path / "net.onnx", ref=folder).status == "passed"


def test_an_export_without_the_head(bert, tmp_path):
    net, folder = bert
    named, unnamed = (export(net.bert, TOKENS, tmp_path / f"{name}.onnx", name) for name in ("last_hidden_state", "y"))
    assert compared(named, ref=folder, text=TEXTS).status == "passed"
    assert compared(unnamed, ref=folder, ref_weights="bert", text=TEXTS).status == "passed"


def test_a_cache_is_given_as_the_module_takes_it(bert, tmp_path):
    class Step(torch.nn.Module):
        def forward(self, input_ids, attention_mask, position_ids, key, value):
            cache = transformers.DynamicCache(config=net.config)
            cache.update(key, value, 0)
            return self.net(
                input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
            ).logits

    config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, attn_implementation="eager")
    step = Step()
    step.net = net = transformers.GPT2LMHeadModel(config).eval()
    net.save_pretrained(tmp_path / "gpt")
    transformers.AutoTokenizer.from_pretrained(bert[1]).save_pretrained(tmp_path / "gpt")
    names = ["input_ids", "attention_mask", "position_ids", "past_key_values.0.key", "past_key_values.0.value"]
    inputs = (
        TOKENS["input_ids"],
        torch.ones(2, 8, dtype=torch.long),
        torch.arange(3, 8).repeat(2, 1),
        *torch.randn(2, 2, 2, 3, 8),
    )
    axes = {
        name: {0: "batch", **({2: "past"} if "past" in name else {1: "all" if "mask" in name else "new"})}
        for name in names
    }
    torch.onnx.export(step.eval(), inputs, tmp_path / "step.onnx", dynamo=False, input_names=names, dynamic_axes=axes)
    assert compared(tmp_path / "step.onnx", ref=tmp_path / "gpt", text=TEXTS[0]).status == "passed"


def test_an_encoder_alone(tmp_path):
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    net = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(num_mel_bins=8, max_source_positions=10, **sizes)
    )
    net.eval().save_pretrained(tmp_path / "whisper")
    path = export(net.get_encoder(), {"input_features": torch.randn(2, 8, 20)}, tmp_path / "encoder.onnx", "y", (0, 2))
    assert compared(path, ref=tmp_path / "whisper").status == "passed"
    assert bndiag.scan(tmp_path / "whisper").models[0].drift.relative_error < 1e-5


def test_images_go_through_timms_transform(tmp_path):
    import timm

    net = timm.create_model(
        "test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32), "mean": (0.9, 0.1, 0.5)}
    ).eval()
    timm.models.save_for_hf(net, tmp_path / "net", safe_serialization=True)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
    picture.save(tmp_path / "photo.png")
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(net))(picture)[None]
    report = compared(tmp_path / "net", tmp_path / "photo.png", ref={"output": net(x).detach().numpy()})
    assert (report.status, causes(report)) == ("passed", [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "pass --trust"),
        ({"_attn_implementation": "someone/kernel"}, "pass --trust"),
        ({"num_hidden_layers": 3}, "which would be random"),
        ({"model_type": "none", "architectures": []}, "the model does not load"),
    ],
)
def test_a_folder_that_cannot_be_trusted_as_it_is(bert, tmp_path, change, message):
    bert[0].save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(bndiag.BndiagError, match=message):
        bndiag.scan(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_text_needs_a_tokenizer(bert, tmp_path):
    with pytest.raises(bndiag.BndiagError, match="needs a tokenizer"):
        bndiag.scan(bert[0], text="a film")
    bert[0].save_pretrained(tmp_path)
    with pytest.raises(bndiag.BndiagError, match="tokenizer"):
        bndiag.scan(tmp_path, text="a film")


@pytest.mark.download
def test_a_name_on_the_hub(tmp_path):
    name = "distilbert/distilgpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, attn_implementation="eager").eval()
    path = export(net, TOKENS, tmp_path / "net.onnx")
    assert compared(path, ref=f"hf:{name}", text="The capital of Germany is").status == "passed"


def test_the_exports_in_its_folder_are_checked_too(bert, tmp_path):
    bert[0].save_pretrained(tmp_path)
    export(bert[0], TOKENS, tmp_path / "net.onnx")
    assert [model.path for model in bndiag.gate(tmp_path).models] == [str(tmp_path), str(tmp_path / "net.onnx")]


def test_a_file_of_texts_must_exist_and_is_never_replaced(bert, tmp_path, cli):
    (texts := tmp_path / "texts.txt").write_text("a film")
    assert cli("scan", bert[1], "--text", texts, "--report", texts, "--force").status == 2
    assert (texts.read_text(), cli("scan", bert[1], "--text", "data/prompts.jsonl").status) == ("a film", 2)
