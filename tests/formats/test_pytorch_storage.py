"""How tensors lie in PyTorch's files, safetensors and Polygraphy's JSON."""

import base64
import io
import json
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import bndiag
from bndiag import BndiagError
from bndiag.formats import load_model
from bndiag.formats.dumps.dump import read_dump
from bndiag.options.settings import Settings
from tests.nets import small_net
from tests.reading import scanned


def assert_holds(path, state):
    layers = load_model(path, Settings()).layers
    assert {layer.id for layer in layers} == {"1", "4"}
    for layer in layers:
        for name, key in (("scale", "weight"), ("mean", "running_mean"), ("variance", "running_var")):
            assert getattr(layer, name).astype(np.float64).tolist() == state[f"{layer.id}.{key}"].double().tolist()


def save_big_endian(state, path, monkeypatch):
    swapped = {key: each.clone() for key, each in state.items()}
    for each in swapped.values():
        each.untyped_storage().byteswap(each.dtype)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save(swapped, path)
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_checkpoint_from_a_big_endian_machine(tmp_path, monkeypatch, dtype):
    path = save_big_endian(small_net().to(dtype).state_dict(), tmp_path / "net.pt", monkeypatch)
    assert_holds(path, torch.load(path))


def test_a_repair_keeps_the_byte_order(tmp_path, monkeypatch):
    state = small_net().state_dict()
    state["1.bias"][0] = 1e-40
    torch.save(state, tmp_path / "little.pt")
    save_big_endian(state, tmp_path / "big.pt", monkeypatch)
    for name in ("little", "big"):
        bndiag.fix(tmp_path / f"{name}.pt", output=tmp_path / f"{name}-fixed.pt", device="cpu")
    fixed = torch.load(tmp_path / "big-fixed.pt")
    torch.testing.assert_close(fixed, torch.load(tmp_path / "little-fixed.pt"), rtol=0, atol=0)
    assert fixed["1.bias"][0] == 0


def test_an_unknown_byte_order_is_refused(tmp_path):
    torch.save(small_net().state_dict(), tmp_path / "net.pt")
    with zipfile.ZipFile(tmp_path / "net.pt") as saved, zipfile.ZipFile(tmp_path / "odd.pt", "w") as odd:
        for name in saved.namelist():
            odd.writestr(name, "middle" if name.endswith("byteorder") else saved.read(name))
    with pytest.raises(BndiagError, match="byte order"):
        load_model(tmp_path / "odd.pt", Settings())


class OnXla:
    """Pickles as a tensor on that device does: through a CPU tensor, or in older releases a NumPy array."""

    def __init__(self, tensor, rebuild):
        self.tensor, self.rebuild = tensor, rebuild

    def __reduce__(self):
        data = self.tensor
        if self.rebuild.endswith("numpy"):
            data = (data.float() if data.dtype == torch.bfloat16 else data).numpy()
        return getattr(torch._utils, self.rebuild), (data, self.tensor.dtype, "xla:0", False)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rebuild", ["_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy"])
def test_tensors_saved_from_xla(tmp_path, rebuild, dtype, protocol):
    state = {key: OnXla(each, rebuild) for key, each in small_net().to(dtype).state_dict().items()}
    torch.save(state, tmp_path / "net.pt", pickle_protocol=protocol)
    assert_holds(tmp_path / "net.pt", torch.load(tmp_path / "net.pt", "cpu", weights_only=False))
    assert load_model(tmp_path / "net.pt", Settings()).stored_format.dtype == str(dtype).removeprefix("torch.")


def test_tensors_inside_the_pickle_are_not_repaired(tmp_path):
    state = small_net().state_dict()
    state["1.bias"][0] = 1e-40
    state = {key: OnXla(each, "_rebuild_device_tensor_from_numpy") for key, each in state.items()}
    torch.save(state, tmp_path / "net.pt")
    with pytest.raises(BndiagError, match="save it again"):
        bndiag.fix(tmp_path / "net.pt", output=tmp_path / "fixed.pt", device="cpu")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("least_rank", [1, 2])
def test_fp8_weights(tmp_path, save, dtype, least_rank):
    state = {key: each.to(dtype) if each.ndim >= least_rank else each for key, each in small_net().state_dict().items()}
    save(state, tmp_path / "net")
    assert_holds(tmp_path / "net", state)
    assert len(scanned(tmp_path / "net").layers) == 2
    assert read_dump(tmp_path / "net").runs[0]["0.weight"].tolist() == state["0.weight"].float().tolist()


def test_packed_floats_are_passed_over(tmp_path):
    state = small_net().state_dict()
    state["0.weight"] = torch.zeros(4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(state, tmp_path / "net.safetensors")
    assert_holds(tmp_path / "net.safetensors", state)


def payload(write, key="array", kind="ndarray", encode=lambda content: base64.b64encode(content).decode()):
    write(file := io.BytesIO())
    return {key: encode(file.getvalue()), "polygraphy_class": kind}


PAYLOADS = {
    "npy": lambda x: payload(lambda file: np.save(file, x.numpy())),
    "npz": lambda x: payload(lambda file: np.savez(file, x.numpy())),
    "latin-1": lambda x: payload(lambda file: np.savez(file, x.numpy()), encode=lambda raw: raw.decode("latin-1")),
    "tensor": lambda x: payload(lambda file: torch.save(x, file), "tensor", "Tensor"),
}


@pytest.mark.parametrize("form", PAYLOADS)
def test_polygraphys_payloads(tmp_path, form):
    x = torch.arange(6.0).reshape(2, 3).T
    outputs = {"y": {"values": PAYLOADS[form](x), "polygraphy_class": "LazyArray"}}
    results = {"lst": [["runner", [{"outputs": outputs}]]], "polygraphy_class": "RunResults"}
    for content in ([{"y": PAYLOADS[form](x)}], results):
        (tmp_path / "saved.json").write_text(json.dumps(content))
        assert read_dump(tmp_path / "saved.json").runs[0]["y"].tolist() == x.tolist()


def test_a_payload_runs_no_code(tmp_path):
    class Prints:
        def __reduce__(self):
            return print, ("ran",)

    (tmp_path / "saved.json").write_text(json.dumps([{"y": PAYLOADS["tensor"](Prints())}]))
    with pytest.raises(BndiagError, match="would run code"):
        read_dump(tmp_path / "saved.json")


def test_a_live_module_with_fp8_statistics():
    norm = nn.BatchNorm1d(4).to(torch.float8_e4m3fn)
    assert load_model(norm, Settings(static=True)).layers[0].variance.tolist() == [1] * 4
