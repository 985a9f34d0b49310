"""Spilling, bands and the estimate of memory, at small sizes."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bndiag.cases import starting
from bndiag.exact import spilling
from bndiag.runtimes import float64_convolution
from bndiag.support import memory
from tests.graphs import chain, images, make_constant
from tests.nets import batch, small_net
from tests.reading import causes, scanned


@pytest.fixture
def copies(monkeypatch):
    """Starts spilling at any size when it is called, and gives the sizes that were spilled."""

    def start():
        sizes, copied = [], spilling._Store.copy
        monkeypatch.setattr(starting, "MOST_IN_ONE", 0)
        monkeypatch.setattr(starting, "_has_room_to_spill", lambda _: True)
        monkeypatch.setattr(spilling, "_LEAST_BYTES", 1)
        monkeypatch.setattr(spilling, "_FILE_BYTES", 2**14)
        monkeypatch.setattr(spilling._Store, "copy", lambda *each: sizes.append(each[1].nbytes()) or copied(*each))
        return sizes

    return start


def figures(report):
    return [report.drift.relative_error, *(value for step in report.trace for value in (step.local_error, step.share))]


@pytest.mark.parametrize("options", [{}, {"backend": "torch", "precision": "fp16"}, {"batch_size": 2}])
def test_a_spilled_scan_gives_the_same_figures(tmp_path, copies, options):
    path, x = make_constant(chain(residual=True), 1).save(tmp_path), images(4)
    in_memory, sizes = scanned(path, x, **options), copies()
    spilled = scanned(path, x, **options)
    assert (figures(spilled), causes(spilled)) == (pytest.approx(figures(in_memory), rel=1e-6), causes(in_memory))
    assert len(sizes) > 2 * len(spilled.trace)


def test_a_spilled_module_and_its_inputs_are_left_as_they_were(copies):
    net, x = small_net(), batch()
    state, address, in_memory, sizes = copy.deepcopy(net.state_dict()), x.data_ptr(), scanned(net, x), copies()
    assert figures(scanned(net, x)) == pytest.approx(figures(in_memory), rel=1e-6)
    assert (bool(sizes), x.data_ptr(), x.equal(batch())) == (True, address, True)
    assert all(each.equal(state[name]) for name, each in net.state_dict().items())


def test_a_module_may_take_gradients_of_its_own(copies):
    net = small_net()
    net.register_forward_hook(lambda _, __, y: y + torch.func.grad(lambda each: each.square().sum())(y))
    copies()
    assert scanned(net, batch()).coverage.not_compared == {}


@given(st.integers(1, 3), st.data(), st.booleans(), st.sampled_from([1, 2]), st.integers(1, 4000))
def test_bands_give_torchs_values_and_gradients(rank, data, biased, groups, band):
    kernel, strides, pads, gaps = (
        data.draw(st.lists(st.integers(*limits), min_size=rank, max_size=rank))
        for limits in ((1, 3), (1, 3), (0, 4), (1, 2))
    )
    random = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, generator=random)
        for shape in ((2, 4, *(7, 6, 5)[:rank]), (6, 4 // groups, *kernel), (6,))
    )
    operands = x.requires_grad_(), weight, bias if biased else None, strides, pads, gaps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(float64_convolution, "BAND_ELEMENTS", band)
        results = (
            float64_convolution.in_bands(*operands, groups),
            torch.convolution(*operands, False, [0] * rank, groups),
        )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))


@pytest.mark.parametrize(("samples", "advice"), [(1, "sides to 54% with --image size="), (8, "--batch-size 2")])
def test_a_run_that_cannot_fit_is_refused_with_its_estimate(tmp_path, monkeypatch, cli, samples, advice):
    """Ten steps each give 4x1024x1024 floats in all, which is 160 MB."""
    path = chain(shape=("n", 4, "height", "width")).save(tmp_path)
    monkeypatch.setattr(starting, "available_memory", lambda: int(0.3 * 1.3 * 160 * 2**20))
    monkeypatch.setattr(starting, "_has_room_to_spill", lambda _: True)
    if samples == 1:
        arguments = "--shape", "1x4x1024x1024"
    else:
        torch.save(torch.zeros(samples, 4, 128, 1024, dtype=torch.float16), tmp_path / "x.pt")
        arguments = "--input", tmp_path / "x.pt", "--batch-size", samples
    cli("scan", path, "--device", "cpu", *arguments).assert_refused("about 0.2 GB", "0.1 GB is free", advice)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "taken"),
    [("0::/job/step", "job", "memory.max", "anon"), ("4:memory:/job", "memory", "memory.limit_in_bytes", "total_rss")],
)
@pytest.mark.skipif(not memory.OWN_GROUPS.exists(), reason="needs Linux")
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, taken):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / "own").write_text(f"2:cpu:/other\n{line}\n")
    for place, most in ((tmp_path / "job/step", "max"), (tmp_path / folder, "5000")):
        (place / limit).write_text(f"{most}\n")
        (place / "memory.stat").write_text(f"file 3000\n{taken} 1000\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.available_memory() == 4000
