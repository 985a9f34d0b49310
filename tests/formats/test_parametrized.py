"""Norms whose parameters a module computes from what it stores."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from bndiag import BndiagError
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from tests.nets import batch, randomized, small_net
from tests.reading import alarms, scanned, skipped_text

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
NAMES = {"weight": "scale", "bias": "bias", "running_var": "variance"}
WAYS = {
    "softplus": lambda module, name: parametrize.register_parametrization(module, name, nn.Softplus()),
    "weight norm": parametrizations.weight_norm,
    "older weight norm": nn.utils.weight_norm,
}
CASES = [*((way, "weight") for way in WAYS), ("softplus", "bias"), ("softplus", "running_var")]


def parametrized_net(way="softplus", name="weight"):
    net = small_net()
    WAYS[way](net[1], name)
    return net.eval()


@pytest.mark.parametrize(("way", "name"), CASES)
def test_a_live_module_gives_the_value_that_it_uses(way, name):
    net = parametrized_net(way, name)
    first, _ = load_model(net, Settings(static=True)).layers
    assert (getattr(first, NAMES[name]).tolist(), first.missing) == (getattr(net[1], name).tolist(), ())
    report = scanned(net, batch())
    assert ({layer.id for layer in report.layers}, alarms(report)) == ({"1", "4"}, [])


@pytest.mark.parametrize(("way", "name"), [*CASES, ("spectral norm", "weight")])
def test_a_state_dict_says_that_the_value_is_not_known(tmp_path, way, name):
    net = small_net()
    WAYS.get(way, nn.utils.spectral_norm)(net[1], name)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    assert [layer.missing for layer in load_model(tmp_path / "net.pt", Settings()).layers] == [(NAMES[name],), ()]
    assert f"the {NAMES[name]} of 1: it is parametrised" in skipped_text(scanned(tmp_path / "net.pt"))


def test_a_factory_makes_it_known(tmp_path):
    net = parametrized_net()
    net[1].parametrizations.weight.original.data += 1
    torch.save(net.state_dict(), tmp_path / "net.pt")
    model = load_model(tmp_path / "net.pt", Settings(factory="tests.formats.test_parametrized:parametrized_net"))
    assert (model.layers[0].scale.tolist(), model.skipped) == (net[1].weight.tolist(), ())


def test_a_state_dict_with_no_other_layer_is_refused(tmp_path):
    torch.save(parametrized_net()[:2].state_dict(), tmp_path / "net.pt")
    with pytest.raises(BndiagError, match=r"parametrised.*--factory"):
        scanned(tmp_path / "net.pt")


def test_a_layer_norm():
    net = randomized(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    WAYS["softplus"](net[1], "weight")
    (layer,) = load_model(net, Settings(static=True)).layers
    assert layer.scale.tolist() == net[1].weight.tolist()
    assert [norm.id for norm in scanned(net, torch.randn(2, 4)).layers_without_statistics] == ["1"]


def test_a_traced_module_gives_the_value_in_a_run():
    traced = torch.jit.trace(parametrized_net(), batch())
    assert "parametrised" in skipped_text(scanned(traced, static=True))
    report = scanned(traced, batch())
    assert (report.skipped, alarms(report)) == ((), [])
