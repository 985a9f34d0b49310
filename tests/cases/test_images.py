import json

import h5py
import numpy as np
import pytest
from PIL import Image

from bndiag import BndiagError
from bndiag.cases.candidates import candidate_feeds
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from tests.graphs import Graph, chain, images
from tests.reading import scanned


def picture(path, shade=0, size=(6, 6), kind=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size[::-1], (shade, 0, 0)).save(path, kind, lossless=True)
    return path


@pytest.fixture
def model(tmp_path):
    return chain(1, channels=3).save(tmp_path)


def read(model, path):
    """The shade of each image, and the feed's assumptions."""
    (feed,) = candidate_feeds(load_model(model, Settings()), path, Settings())
    shades = [round(255 * each) for batch, _ in feed.batches(10**6) for each in batch["x"][:, 0, 0, 0].tolist()]
    return shades, " | ".join(feed.assumptions)


def test_every_kind_of_image_is_read_and_the_rest_is_listed(model, tmp_path):
    for shade, name in enumerate(["a.png", "b.WebP", "c.bmp", "d.TIFF", "e.gif", "f.ppm", "g.tga"]):
        picture(tmp_path / "photos" / name, shade)
    picture(tmp_path / "photos/h", 7, kind="WEBP")
    picture(tmp_path / "photos/masks/a.png")
    for name in ("labels.csv", "z.heic", ".hidden"):
        (tmp_path / "photos" / name).write_text("a,1")
    shades, assumptions = read(model, tmp_path / "photos")
    assert shades == list(range(8))
    assert "were left out: labels.csv, masks, z.heic" in assumptions
    assert read(model, tmp_path / "photos/c.bmp")[0] == [2]


def test_a_folder_for_each_class(model, tmp_path):
    for shade, name in enumerate(["cat/2.png", "cat/10.bmp", "dog/1.png", "dog/small/1.png", ".cache/1.png"]):
        picture(tmp_path / "val" / name, shade)
    (tmp_path / "val/labels.txt").write_text("cat 0\ndog 1\n")
    (tmp_path / "val/dog/again").symlink_to(tmp_path / "val")
    shades, assumptions = read(model, tmp_path / "val")
    assert (shades, "left out: dog/again, labels.txt" in assumptions) == ([0, 1, 2, 3], True)


def test_arrays_come_before_the_pictures_that_show_them(model, tmp_path):
    picture(tmp_path / "inputs/plots/x.png")
    np.full((3, 6, 6), 9 / 255, np.float32).tofile(tmp_path / "inputs/x.bin")
    shades, assumptions = read(model, tmp_path / "inputs")
    assert (shades, "left out: plots" in assumptions) == ([9], True)


def test_what_pillow_only_recognises_or_would_run_is_no_image(model, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = images(shape=(3, 6, 6))
    assert scanned(model, tmp_path / "x.h5").run.samples == 2
    picture(tmp_path / "photos/a.png")
    picture(tmp_path / "photos/b.eps")
    assert "left out: b.eps" in read(model, tmp_path / "photos")[1]
    picture(tmp_path / "photos/c.png", kind="EPS")
    with pytest.raises(BndiagError, match=r"c\.png"):
        read(model, tmp_path / "photos")


@pytest.mark.parametrize("dtype", [np.uint16, ">u2"])
def test_a_tiff_of_16_bits(model, tmp_path, dtype):
    Image.fromarray(np.full((6, 6), 200 * 257, dtype)).save(tmp_path / "deep.tif")
    assert read(model, tmp_path / "deep.tif")[0] == [200]


@pytest.mark.parametrize("pixels", [np.float32(0.5), np.int32(2**20)])
def test_pixels_without_a_known_range_are_refused(model, tmp_path, pixels):
    Image.fromarray(np.full((6, 6), pixels)).save(tmp_path / "deep.tif")
    with pytest.raises(BndiagError, match=r"\.npy"):
        read(model, tmp_path / "deep.tif")


def test_a_snapshot_is_retaken_on_the_images_that_it_was_taken_on(cli, model, tmp_path):
    picture(tmp_path / "photos/b.png", 9)
    picture(tmp_path / "photos/a.bmp", 200)
    baseline = ["--baseline", tmp_path / "baseline.json", "--device", "cpu"]
    assert cli("gate", model, "--input", tmp_path / "photos", *baseline, "--update-baseline").status == 0
    for inputs in ([], ["--input", tmp_path / "photos"]):
        result = cli("gate", model, *inputs, *baseline, "--format", "json")
        assert result.status == 0, result.err or json.dumps(result.model["skipped"])


def halving_and_doubling(path):
    """Like a U-Net, it needs sides that 8 divides."""
    graph = Graph(("n", 3, "h", "w"))
    small = graph.add("MaxPool", graph.norm("x", channels=3), kernel_shape=[8, 8], strides=[8, 8])
    graph.add("Add", "x", graph.add("Resize", small, "", np.float32([1, 1, 8, 8])))
    return graph.save(path)


@pytest.mark.parametrize("command", [["scan"], ["scan", "--precision", "fp16"], ["dump", "-o", "out.npz"]])
@pytest.mark.parametrize("good", ["a.png", "z.png"])
def test_an_image_whose_sides_do_not_suit_the_model(cli, tmp_path, monkeypatch, command, good):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "photos" / good, size=(16, 16))
    picture(tmp_path / "photos/odd.png", size=(30, 41))
    arguments = [*command, halving_and_doubling(tmp_path), "--input", "photos", "--device", "cpu"]
    cli(*arguments).assert_refused("odd.png", "30x41", "--image size=32x40")
    cli(*arguments, "--image", "size=23x23").assert_refused("resized to 23x23", "--image size=24x24")
    assert cli(*arguments, "--image", "size=32x40").status == 0


def test_a_failure_that_no_size_cures_is_not_blamed_on_the_image(tmp_path):
    graph = Graph(("n", 3, "h", "w"))
    graph.add("Reshape", graph.norm("x", channels=3), [1, 7])
    with pytest.raises(BndiagError, match="does not run on these inputs"):
        scanned(graph.save(tmp_path), picture(tmp_path / "a.png"))
