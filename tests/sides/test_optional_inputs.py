"""Both sides get the same inputs, optional ones too, or there is no verdict."""

import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from bndiag import BndiagError
from tests.nets import batch, randomized
from tests.reading import alarms, causes, compared, scanned

X = batch(3, (5, 8))
MASK = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]])
SHIFT = batch(3, (5,), seed=1)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(8, 6), nn.LayerNorm(6)
        randomized(self)

    def forward(self, x, shift=None, mask=None, power=None):
        y = self.norm(self.dense(x)) ** (power or 1)
        y = y if shift is None else y + shift[..., None]
        return (y if mask is None else y * mask[..., None]).sum(1)


class AllOptional(Pooling):
    def forward(self, x=None, shift=None, mask=None, **_):
        return super().forward(x, shift, mask)


class Keywords(Pooling):
    def forward(self, x, **more):
        return super().forward(x, mask=more.get("mask"))


class Plain(Pooling):
    def forward(self, x):
        return super().forward(x)


def exported(folder, names=None, **inputs):
    path = folder / "model.onnx"
    torch.onnx.export(Pooling(), (), path, kwargs=inputs, input_names=names or list(inputs), dynamo=False)
    return path


def is_sound(report):
    return (report.status, alarms(report), report.drift.relative_error < 1e-5) == ("passed", [], True)


@pytest.mark.parametrize(
    "reference",
    [Pooling, AllOptional, Keywords, lambda: nn.DataParallel(Pooling()).eval()],
    ids=["optional", "all", "keywords", "wrapped"],
)
def test_an_optional_input_reaches_the_reference_by_name(tmp_path, reference):
    assert is_sound(compared(exported(tmp_path, x=X, mask=MASK), {"x": X, "mask": MASK}, ref=reference()))


def test_other_names_pair_by_position_or_by_map(tmp_path):
    report = compared(exported(tmp_path, ["a", "b"], x=X, shift=SHIFT), (X, SHIFT), ref=Pooling())
    assert (is_sound(report), any("x=a, shift=b" in note for note in report.run.assumptions)) == (True, True)
    assert is_sound(
        compared(exported(tmp_path, ["a", "b"], x=X, mask=MASK), (X, MASK), ref=Pooling(), map={"mask": "b"})
    )


def test_a_module_gets_its_optional_inputs_from_files_and_dumps(tmp_path):
    np.savez(tmp_path / "inputs.npz", mask=MASK, x=X)
    assert "mask 3x5" in scanned(Pooling(), tmp_path / "inputs.npz").run.inputs
    assert is_sound(compared(Pooling(), tmp_path / "inputs.npz", ref=exported(tmp_path, x=X, mask=MASK)))
    assert is_sound(compared(Pooling(), ref={"x": X, "mask": MASK, "output": Pooling()(X, mask=MASK)}))


def test_keywords_in_another_order_and_arguments_that_are_no_tensors(tmp_path):
    inputs = {"mask": MASK.float(), "shift": SHIFT, "x": X}
    assert is_sound(compared(Pooling(), inputs, ref=exported(tmp_path, x=X, shift=SHIFT, mask=MASK.float())))
    assert is_sound(compared(Pooling(), inputs | {"power": 2}, ref=Pooling()))


def test_a_model_that_ignores_its_mask_fails():
    class Ignoring(Pooling):
        def forward(self, x, mask=None):
            return super().forward(x)

    assert causes(compared(Ignoring(), {"x": X, "mask": MASK}, ref=Pooling()))


@pytest.mark.parametrize(("reference", "name"), [(Plain, "mask"), (Keywords, "keep")])
def test_an_input_that_the_reference_does_not_take_is_refused(tmp_path, reference, name):
    with pytest.raises(BndiagError, match=f"the model gets {name}, which .* does not take"):
        bndiag.compare(exported(tmp_path, ["x", name], x=X, mask=MASK), (X, MASK), ref=reference())


def test_an_input_that_only_the_reference_takes_is_refused(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=X, mask=MASK)
    with pytest.raises(BndiagError, match="takes mask, which the model does not get"):
        bndiag.compare(exported(tmp_path, x=X), tmp_path / "inputs.npz", ref=Pooling())
    with pytest.raises(BndiagError, match="made with the input mask"):
        bndiag.compare(Pooling(), X, ref={"x": X, "mask": MASK, "output": Pooling()(X, mask=MASK)})


def test_a_dump_with_more_inputs_than_the_model_is_refused(cli, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=X, mask=MASK)
    cli("dump", exported(tmp_path, x=X, mask=MASK), "--input", tmp_path / "inputs.npz", "-o", tmp_path / "dump.npz")
    assert is_sound(compared(Pooling(), ref=tmp_path / "dump.npz"))
    cli("compare", exported(tmp_path, x=X), "--ref", tmp_path / "dump.npz").assert_refused("input mask")


@pytest.mark.parametrize("inputs", [None, {"x": X, "mask": MASK}])
def test_a_dump_that_was_made_without_an_input_is_refused(tmp_path, cli, inputs):
    (tmp_path / "plain").mkdir()
    np.save(tmp_path / "x.npy", X)
    cli("dump", exported(tmp_path / "plain", x=X), "--input", tmp_path / "x.npy", "-o", tmp_path / "dump.npz")
    with pytest.raises(BndiagError, match="was made without the input mask"):
        compared(exported(tmp_path, x=X, mask=MASK), inputs, ref=tmp_path / "dump.npz")
