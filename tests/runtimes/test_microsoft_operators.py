"""onnxruntime's own operators, against its kernels."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from bndiag.errors import Unsupported
from bndiag.runtimes.onnx.interpreter import uncovered
from bndiag.runtimes.onnx.operators import NEWEST_OPSET
from bndiag.runtimes.onnx.program import graph_steps
from tests.runtimes.single_nodes import DEVICES, SingleNode, normal

own = partial(SingleNode, domain="com.microsoft")
IMAGES, FILTERS, TOKENS = normal(2, 4, 7, 6), normal(6, 4, 3, 3) / 4, normal(2, 5, 8)
SCALE, SHIFT, BIAS = (normal(8, seed=seed) for seed in range(3))


@pytest.mark.parametrize("residual", [[], [normal(2, 6, 5, 4)]], ids=["alone", "residual"])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        (None, None),
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.5]),
        ("Clip", [0.0, float(np.finfo(np.float32).max)]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_convolution(name, numbers, residual):
    own("FusedConv", IMAGES, FILTERS, normal(6), *residual, activation=name, activation_params=numbers).assert_agrees()


def test_fused_convolution_with_odd_windows():
    options = {"activation": "Relu", "group": 2}
    own("FusedConv", IMAGES, normal(6, 2, 2, 3), auto_pad="SAME_LOWER", strides=[2, 1], **options).assert_agrees()
    own(
        "FusedConv", TOKENS[:, :4], normal(2, 2, 3), "", normal(2, 2, 5), pads=[1, 0], dilations=[2], **options
    ).assert_agrees()


def test_an_unknown_activation_is_not_guessed():
    with pytest.raises(Unsupported, match="'Mystery' is not covered"):
        own("FusedConv", IMAGES, FILTERS, activation="Mystery").exact()


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        *[(name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")],
        *[(name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")],
        *[(name, {"alpha": 0.3, "beta": 0.6}) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")],
        ("Selu", {"alpha": 1.2, "gamma": 0.7}),
    ],
)
def test_fused_gemm(name, numbers):
    options = {"activation": name, **{f"activation_{key}": value for key, value in numbers.items()}}
    own("FusedGemm", normal(3, 5), normal(5, 4), **options).assert_agrees()
    product = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    own("FusedGemm", normal(5, 3), normal(4, 5), normal(4), **product, **options).assert_agrees()


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_fused_matmul(flags):
    options = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    own("FusedMatMul", normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1), alpha=0.3, **options).assert_agrees()


@pytest.mark.parametrize(("a", "b"), [((4,), (2, 3, 4)), ((2, 1, 4, 3), (5, 2, 4))])
def test_fused_matmul_of_vectors_and_unequal_ranks(a, b):
    own("FusedMatMul", normal(*a), normal(*b), transA=1, transB=1).assert_agrees()


def test_fused_matmul_transposes_before_a_vector_too():
    """onnxruntime 1.32's own kernel reshapes the matrix instead, an error that the exact form must not share."""
    a, b = normal(4, 3), normal(4)
    expected = SingleNode("Einsum", a, b, equation="ji,j->i").graph.run(a)
    own("FusedMatMul", a, b, transA=1).assert_agrees(expected=expected)


def test_fused_matmul_scales_before_it_rounds_to_fp16():
    large = np.full((2, 2), 256, np.float32)
    own("FusedMatMul", large, large, alpha=0.125).assert_agrees()


SKIP, WITH_SUM = normal(2, 5, 8, seed=1), ["y", "", "", "sum"]
ATTENTION = partial(own, "Attention", TOKENS, normal(8, 24) / 3, normal(24), num_heads=2)
LOWER = np.tril(np.ones((2, 5, 5), np.int32))
NODES = {
    "gelu": own("Gelu", 3 * TOKENS),
    "bias gelu": own("BiasGelu", TOKENS, BIAS),
    "fast gelu": own("FastGelu", 3 * TOKENS),
    "fast gelu with bias": own("FastGelu", TOKENS, BIAS),
    "quick gelu": own("QuickGelu", 3 * TOKENS),
    "silu": own("QuickGelu", TOKENS, alpha=1.0),
    "skip": own("SkipLayerNormalization", TOKENS, SKIP, SCALE),
    "skip of small values": own("SkipLayerNormalization", TOKENS / 1000, SKIP / 1000, SCALE, SHIFT),
    "skip with all": own("SkipLayerNormalization", TOKENS, SKIP, SCALE, SHIFT, BIAS, epsilon=0.1, outputs=WITH_SUM),
    "skip with bias alone": own("SkipLayerNormalization", TOKENS, SKIP, SCALE, "", BIAS, outputs=["y", "", ""]),
    "skip for all samples": own("SkipLayerNormalization", TOKENS, SKIP[0], SCALE, SHIFT, outputs=WITH_SUM),
    "skip with statistics": own("SkipLayerNormalization", TOKENS, SKIP, SCALE, outputs=["y", "mean", "inverse"]),
    "simplified skip": own("SkipSimplifiedLayerNormalization", TOKENS, SKIP, SCALE),
    "simplified skip with all": own(
        "SkipSimplifiedLayerNormalization", TOKENS, SKIP, SCALE, BIAS, epsilon=0.1, outputs=["y", "m", "i", "sum"]
    ),
    "simplified": SingleNode("SimplifiedLayerNormalization", TOKENS, SCALE, outputs=["y", "inverse"]),
    "simplified over two axes": SingleNode("SimplifiedLayerNormalization", TOKENS, SKIP[0], axis=1, epsilon=0.1),
    "attention": ATTENTION(),
    "attention with lengths": ATTENTION(np.int32([3, 5]), scale=0.2),
    "attention with ends and starts": ATTENTION(np.int32([4, 5, 0, 2])),
    "attention with a key mask": ATTENTION(LOWER[0, 2:4], mask_filter_value=-2.0),
    "attention with a full mask": ATTENTION(LOWER),
    "attention with a bias": ATTENTION("", "", normal(1, 2, 5, 5)),
    "causal attention": ATTENTION(unidirectional=1, outputs=["y", "present"]),
    "causal attention with a mask": ATTENTION(LOWER[0, 2:4], unidirectional=1),
    "attention with wider values": ATTENTION(qkv_hidden_sizes=[6, 6, 12]),
    "convolution": own("FusedConv", IMAGES, FILTERS, normal(6), normal(2, 6, 5, 4), activation="Tanh"),
    "gemm": own("FusedGemm", normal(3, 5), normal(5, 4), normal(4), activation="Tanh"),
    "matmul": own("FusedMatMul", TOKENS, SKIP, transB=1, alpha=0.5),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NODES)
def test_agrees_with_onnxruntime(name, device):
    NODES[name].assert_agrees(device)


@pytest.mark.parametrize("name", NODES)
def test_has_a_derivative(name):
    NODES[name].assert_differentiable()


@pytest.mark.parametrize(
    ("name", "role"), [("convolution", "convolution"), ("gemm", "matrix product"), ("matmul", "matrix product")]
)
def test_fused_products_count_as_products(name, role):
    single = NODES[name]
    assert [step.role for step in graph_steps(single.graph.graph(), ["x"])] == [role]
    (result,) = single.interpreted(floats=torch.float32, simulate_tf32=True)
    assert 1e-5 < np.abs(result.numpy() - single.graph.run(single.x)[0]).max() < 1e-2


def test_a_name_means_nothing_in_another_domain():
    for op, domain in (("FusedConv", "custom"), ("Conv", "com.microsoft.nchwc"), ("Relu", "com.microsoft")):
        single = SingleNode(op, IMAGES, domain=domain)
        assert uncovered(single.node, 19) == f"{domain}.{op} is not a standard operator"
        assert [step.role for step in graph_steps(single.graph.graph(), ["x"])] == ["other"]


def test_a_future_opset_does_not_change_them():
    assert [uncovered(NODES[name].node, NEWEST_OPSET + 1) for name in ("gelu", "simplified")] == [None, None]
