import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("platform", "machine", "expected"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_each_platform_gets_exactly_one_onnxruntime(platform, machine, expected):
    environment = {"sys_platform": platform, "platform_machine": machine}
    runtimes = [Requirement(each) for each in PROJECT["dependencies"] if each.startswith("onnxruntime")]
    assert [each.name for each in runtimes if each.marker.evaluate(environment)] == [expected]
