"""The HTML report, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest
import torch

from docs.pictures import OFFLINE
from tests.graphs import Graph, chain, images, make_constant
from tests.nets import small_net

webdriver = pytest.importorskip("selenium.webdriver")
By = pytest.importorskip("selenium.webdriver.common.by").By
HOSTILE = "</text></svg><img src=x onerror=alert(1)><script>alert(2)</script>$\\frac$ {{ 7 * 7 }}\x1b"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in ("headless", "window-size=1200,900", *OFFLINE.split(), *["no-sandbox"] * as_root):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def show(cli, browser, tmp_path):
    """Runs a command and opens its report, which must load cleanly, alone, and fit the window."""

    def run(*arguments, status=0):
        assert cli(*arguments, "--report", tmp_path / "report.html").status == status
        browser.get((tmp_path / "report.html").as_uri())
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        return browser

    return run


def texts(page, selector):
    return page.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)


def sort_by(page, heading):
    page.find_element(By.XPATH, f"//th/button[.='{heading}']").click()
    return texts(page, "td.name")


def test_a_scan_of_five_layers(show, tmp_path):
    graph = make_constant(chain(5), 2)
    page = show("scan", graph.save(tmp_path), "--device", "cpu")
    assert "1 error in 5 BN layers" in texts(page, ".verdict")[0]
    assert texts(page, ".finding.error b") == ["error: cancellation at bn2"]
    assert texts(page, "h3") == ["Error against exact arithmetic", "Shares of the drift", "Variances", "Layers"]
    errors, shares, variances = (set(texts(page, f"figure:nth-of-type({n}) text")) for n in (1, 2, 3))
    assert errors >= {"total error", "own error, BN", "suspect", "bn2"}
    assert shares >= {"bn2", "100%"}
    assert variances >= {"epsilon", "fp16 largest", "fp16 least normal", "fp32 largest", "fp32 least normal"}
    assert all(each.size["height"] > 80 for each in page.find_elements(By.TAG_NAME, "svg"))

    by_variance = sorted((f"bn{n}" for n in range(5)), key=lambda name: graph.weights[f"{name}.variance"].min())
    assert texts(page, "td.name")[0] == "bn2"
    assert (sort_by(page, "Min variance"), sort_by(page, "Min variance")) == (by_variance, by_variance[::-1])


def test_five_hundred_layers(show, tmp_path):
    graph, x = Graph(), "x"
    for index in range(500):
        x = graph.norm(x, f"bn{index}", **({"variance": {0: -1e-7}, "scale": {0: 1e-3}} if index == 321 else {}))
    page = show("scan", graph.save(tmp_path))
    assert texts(page, "td.name")[0] == "bn321"
    assert "bn321" in texts(page, "figure:nth-of-type(1) text")
    assert len(texts(page, "svg text")) < 120
    assert sort_by(page, "Layer") == sort_by(page, "#") == [f"bn{index}" for index in range(500)]


@pytest.mark.parametrize("side", ["--ref", "--actual"])
def test_a_comparison(show, tmp_path, side):
    other, names = chain(), ["bn0_out", "bn1_out", "bn2_out", "head_out"]
    other.nodes[4].attribute.add(name="epsilon", f=0.01, type=1)
    np.savez(tmp_path / "dump.npz", x=images(), **dict(zip(names, other.run(images(), *names), strict=True)))
    page = show("compare", chain().save(tmp_path), side, tmp_path / "dump.npz", status=1)
    assert texts(page, "h3")[0].endswith("dump.npz")
    assert "Shares of the drift" in texts(page, "h3")
    assert {"total error", "suspect"} <= set(texts(page, "figure:nth-of-type(1) text"))
    assert [sort_by(page, "Own difference") for _ in range(2)][1][0] == "bn1"


def test_a_gate_with_a_hostile_name_nan_and_a_file_that_cannot_be_read(show, tmp_path):
    graph = Graph()
    graph.norm("x", HOSTILE, variance={0: -1, 1: np.nan})
    graph.save(tmp_path / "<b>.onnx" if os.name == "posix" else tmp_path)
    (tmp_path / "z.onnx").touch()
    page = show("gate", tmp_path, status=2)
    assert (texts(page, "img"), len(texts(page, "script"))) == ([], 1)
    assert texts(page, "td.name") == [HOSTILE.replace("\x1b", r"\x1b")]
    assert any("$\\frac$ {{ 7 * 7 }}" in each for each in texts(page, "svg text"))
    assert ["FAILED" in each or "COULD NOT" in each for each in texts(page, "nav a")] == [True, True]


def test_a_trend(show, tmp_path):
    state = small_net().state_dict()
    for step in range(4):
        state["4.running_var"][0] = 10.0 ** (-3 * step)
        torch.save({"step": 100 * step, "model": state}, tmp_path / f"{step}.pt")
    page = show("scan", "--trend", tmp_path)
    assert "4 checkpoints: 1 of 2 BN layers collapsed" in texts(page, ".verdict")[0]
    assert texts(page, "h3")[:2] == ["Least variance of each layer", "Dead channels"]
    assert texts(page, "tr.warning td")[:5:4] == ["4", "200"]


@pytest.mark.parametrize(("flags", "headings"), [(["--static"], ["Variances", "Layers"]), (["--seed", "-1"], [])])
def test_what_was_not_measured_is_not_drawn(show, tmp_path, flags, headings):
    assert texts(show("scan", chain().save(tmp_path), *flags, status=0 if headings else 2), "h3") == headings
