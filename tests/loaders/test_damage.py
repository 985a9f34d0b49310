"""A damaged file gives a result or a `BndiagError`, and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import bndiag
from bndiag.loaders.dumps import read_dump
from tests.graphs import chain, images
from tests.nets import batch, small_net

MODELS = {
    "m.onnx": lambda path: chain(2).save(path),
    "state.pt": lambda path: torch.save(small_net().state_dict(), path),
    "old.pt": lambda path: torch.save(small_net(), path, _use_new_zipfile_serialization=False),
    "script.pt": lambda path: torch.jit.script(small_net()).save(path),
    "m.pt2": lambda path: torch.export.save(torch.export.export(small_net(), (batch(),)), path),
    "m.safetensors": lambda path: save_file(small_net().state_dict(), path),
}
DUMPS = {
    "d.npz": lambda path: np.savez(path, x=images(1), y=images(1)),
    "d.npy": lambda path: np.save(path, images(1)),
    "d.csv": lambda path: np.savetxt(path, images(1).reshape(12, 12), "%g", ","),
}
damage = st.tuples(
    st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4), st.floats(0, 4)
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name, write in (MODELS | DUMPS).items():
        write(folder / name)
    return folder


def damaged(path, changes, kept):
    content = bytearray(path.read_bytes())
    for place, byte in changes:
        content[int(place * len(content))] = byte
    copy = path.with_name(f"damaged-{path.name}")
    copy.unlink(missing_ok=True)  # an earlier one may still be mapped
    copy.write_bytes(content[: int(kept * len(content))])
    return copy


def outcome(read):
    try:
        return read() and "read"
    except bndiag.BndiagError as error:
        return "refused" if len(str(error).splitlines()) == 1 else str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=150)
@given(damage)
def test_models(samples, name, how):
    path = damaged(samples / name, *how)
    assert outcome(lambda: bndiag.to_json(bndiag.scan(path, device="cpu"))) in ("read", "refused")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DUMPS)
@settings(max_examples=150)
@given(damage)
def test_dumps(samples, name, how):
    assert outcome(lambda: read_dump(damaged(samples / name, *how))) in ("read", "refused")
