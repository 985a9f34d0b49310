"""The ways in which transformers and its users name shards."""

import json

import pytest
import torch
from safetensors.torch import save_file

from bndiag import BndiagError
from bndiag.formats import find_models, load_model
from bndiag.options.settings import Settings
from tests.nets import small_net

NAMINGS = {
    "pickles": ("pytorch_model-{:05d}-of-00002.bin", 1),
    "a variant": ("pytorch_model.fp16-{:05d}-of-00002.bin", 1),
    "a variant at the end": ("model-{:05d}-of-00002.fp16.safetensors", 1),
    "from zero": ("model-{:05d}-of-00001.safetensors", 0),
    "six digits": ("model-{:05d}-of-000002.safetensors", 1),
}


def write(folder, pattern, first, indexed=True):
    """Each shard holds one batch norm."""
    state, names = small_net().state_dict(), [pattern.format(first + each) for each in range(2)]
    places = {key: names[key > "3"] for key in state}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save = torch.save if name.endswith(".bin") else save_file
        save({key: each for key, each in state.items() if places[key] == name}, folder / name)
    if indexed:
        (folder / "model.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return [folder / name for name in names]


def layer_names(path):
    return {layer.id for layer in load_model(path, Settings()).layers}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("naming", NAMINGS)
def test_the_folder_or_any_shard_gives_the_whole(tmp_path, naming, indexed):
    shards = write(tmp_path, *NAMINGS[naming], indexed)
    assert find_models(tmp_path) == shards[:1]
    assert [layer_names(each) for each in shards] == [{"1", "4"}] * 2


def test_a_folder_that_lacks_its_first_shard(tmp_path):
    write(tmp_path, *NAMINGS["from zero"])[0].unlink()
    (found,) = find_models(tmp_path)
    with pytest.raises(BndiagError, match=r"00000-of-00001\.safetensors is missing"):
        layer_names(found)


def test_an_index_may_lead_into_a_folder_but_not_out(tmp_path):
    write(tmp_path, "parts/{}.safetensors", 1)
    assert layer_names(tmp_path / "model.index.json") == {"1", "4"}
    write(tmp_path / "parts", "../{}.safetensors", 1)
    with pytest.raises(BndiagError, match="outside its folder"):
        layer_names(tmp_path / "parts/model.index.json")
