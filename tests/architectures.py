"""Real architectures in small sizes, with random weights, and their exports by torch's defaults."""

import copy
import warnings
from functools import cache

import numpy as np
import onnx
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.graphs import run_onnx

_TEXT = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_TEXT |= {"vocab_size": 99, "initializer_range": 0.15, "use_cache": False}


def _pictures(size, key="x"):
    return lambda count: {key: torch.randn(count, 3, size, size)}


def _sentences(count):
    """The last one is padded."""
    mask = torch.ones(count, 9, dtype=torch.int64)
    mask[-1, 6:] = 0
    return {"input_ids": torch.randint(3, 99, (count, 9)), "attention_mask": mask}


def _timm(name, size=32, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=12, **options)

    return build, _pictures(size)


def _transformers(name, draw=_sentences, **options):
    def build():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**options))

    return build, draw


QUICK = {
    "resnet": _timm("resnet18", channels=(8, 12, 16, 24), stem_type="deep", stem_width=4, zero_init_last=False),
    "vit": _timm("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=24, depth=3),
    "llama": _transformers("LlamaForCausalLM", num_key_value_heads=2, **_TEXT),
}
SLOW = {
    "mobilenet": _timm("mobilenetv3_small_050", 64),
    "efficientnet": _timm("tf_efficientnet_lite0", 48),
    "regnet": _timm("regnety_002", 64, zero_init_last=False),
    "densenet": _timm("densenet121", growth_rate=8, block_config=(2, 3, 2)),
    "convnext": _timm("convnext_atto", ls_init_value=0.7, dims=(8, 16, 24, 32), depths=(1, 2, 2, 1)),
    "swin": _timm("swin_tiny_patch4_window7_224", 56, img_size=56, embed_dim=12, depths=(2, 2), num_heads=(2, 2)),
    "mixer": _timm("mixer_s16_224", img_size=32),
    "bert": _transformers("BertForSequenceClassification", num_labels=12, **_TEXT),
    "gpt2": _transformers("GPT2LMHeadModel", bos_token_id=0, eos_token_id=0, **_TEXT),
    "t5": _transformers(
        "T5EncoderModel", vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=3, attn_implementation="eager"
    ),
    "hubert": _transformers(
        "HubertForCTC", lambda count: {"input_values": torch.randn(count, 2400)}, conv_dim=(16,) * 7, **_TEXT
    ),
}


class Architecture:
    """`net` has norms with parameters of their own, and statistics that fit its inputs."""

    def __init__(self, name):
        build, self.draw = (QUICK | SLOW)[name]
        torch.manual_seed(0)
        self.net = build().eval()
        with torch.no_grad():
            for norm in (module for module in self.net.modules() if "Norm" in type(module).__name__):
                for key, parameter in norm.named_parameters(recurse=False):
                    parameter.uniform_(*((0.5, 1.1) if key == "weight" else (-0.2, 0.5)))
                if isinstance(norm, nn.BatchNorm2d):
                    norm.train().momentum = 1.0
            for layer in (module for module in self.net.modules() if isinstance(module, nn.Linear | nn.Conv2d)):
                if not layer.weight.any():  # Some heads start at zero, and would hide every fault.
                    layer.weight.normal_(0, 0.1)
                if layer.bias is not None:
                    layer.bias.normal_(0, 0.1)
            self.net(**self.draw(24))
        self.net.eval()
        self.inputs, self.unseen = self.draw(2), self.draw(2)

    def copy(self):
        return copy.deepcopy(self.net)

    def export(self, path, net=None, **options):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(net or self.net, (), path, kwargs=self.inputs, verbose=False, **options)
        return path

    @torch.no_grad()
    def drift(self, model, inputs=None):
        """Of an ONNX model by onnxruntime, from the net by torch. The inputs are unseen ones unless they are given."""
        inputs = inputs or self.unseen
        names = [
            given.name for given in (model if isinstance(model, onnx.ModelProto) else onnx.load(model)).graph.input
        ]
        actual = run_onnx(model, {name: inputs[name].numpy() for name in names})
        expected = [leaf.numpy() for leaf in tree_leaves(self.net(**inputs))]
        errors = (np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True))
        return max(np.nan_to_num(list(errors), nan=np.inf))


architecture = cache(Architecture)
