"""No file runs code unless the user has asked for that."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import bndiag
from bndiag.formats.originals.keras_code import code_in
from tests.graphs import chain
from tests.nets import small_net
from tests.ports import export
from tests.processes import ENVIRONMENT, process

PLANTED = "open({mark!r}, 'w').close()\n"
IN_PYTHON = "import bndiag; bndiag.scan(['a.onnx', 'b.onnx'], static=True, jobs=2)"
ON_ALL_CORES = """
import joblib, bndiag, bndiag.numerics.oracle as oracle
joblib._parallel_backends.cpu_count, oracle._TASK_ELEMENTS = lambda: 2, 1
bndiag.scan('a.onnx', exact=True, device='cpu')
"""


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The file that planted code makes. The current folder is a new one below it."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "it-ran"


def plant(name, mark, more=""):
    Path(name).write_text(PLANTED.format(mark=str(mark)) + more)


@pytest.mark.parametrize("script", [None, IN_PYTHON, ON_ALL_CORES], ids=["command", "library", "exact"])
def test_workers_import_nothing_from_the_current_folder(mark, script):
    chain(1).save(Path("a.onnx"))
    chain(1).save(Path("b.onnx"))
    for name in ("json.py", "pickle.py", "joblib.py"):
        plant(name, mark)
    if script:
        ended = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, env=ENVIRONMENT)
    else:
        ended = process("scan", "a.onnx", "b.onnx", "--static", "--jobs", "2")
    assert (mark.exists(), ended.returncode) == (False, 0), ended.stderr


@pytest.mark.parametrize("line", ['factory = "planted:build"', 'factory = "planted:build"\nsource = "net.pt"'])
def test_static_builds_nothing(cli, mark, line):
    sys.modules.pop("planted", None)
    torch.save(small_net().state_dict(), "net.pt")
    model = export(small_net(), Path("net.onnx"), fold=True) if "source" in line else "net.pt"
    plant("planted.py", mark, "from tests.nets import small_net as build")
    Path("bndiag.toml").write_text(line)
    result = cli("gate", model, "--static", "--allow-no-batch-norm")
    assert (mark.exists(), result.status) == (False, 0)


@pytest.mark.parametrize("in_repository", [False, True])
def test_a_configuration_above_counts_only_within_a_repository(mark, in_repository):
    Path("../bndiag.toml").write_text("tolerance = 0.125")
    if in_repository:
        Path("../.git").mkdir()
    (report,) = bndiag.gate(chain(1).save(Path("a.onnx")), static=True).models
    assert (report.run.tolerance == 0.125) == in_repository


def imports_what_it_finds():
    """As libraries do for their optional packages."""

    def try_import(*_):
        with suppress(ImportError):
            __import__("an_optional_package")

    try_import()
    net = small_net()
    net.register_forward_hook(try_import)
    return net


def test_an_installed_factory_imports_nothing_from_the_current_folder(cli, mark):
    torch.save(small_net().state_dict(), "net.pt")
    plant("an_optional_package.py", mark)
    result = cli("scan", "net.pt", "--factory", f"{__name__}:imports_what_it_finds", "--shape", "1x3x8x8")
    assert (mark.exists(), result.status) == (False, 0)


def test_a_factory_in_the_current_folder_may_import_from_it_as_it_runs(cli, mark):
    torch.save(small_net().state_dict(), "net.pt")
    plant("own_helper.py", mark)
    Path("own_net.py").write_text(
        "import torch\nfrom tests.nets import small_net\n"
        "class Net(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        import own_helper\n"
        "        return super().forward(x)\n"
        "def build(): return Net(*small_net())\n"
    )
    result = cli("gate", "net.pt", "--factory", "own_net:build", "--shape", "1x3x8x8")
    assert (mark.exists(), result.status) == (True, 0)


@pytest.mark.parametrize(
    ("module", "name", "registered", "is_code"),
    [
        ("builtins", "relu", "function", False),
        ("keras.src.activations.activations", "hard_silu", None, False),
        ("builtins", "eval", "function", True),
        ("builtins", "breakpoint", None, True),
        ("builtins", "sparse_plus", "exec", True),
        ("keras.src.ops.core", "custom_gradient", None, True),
    ],
)
def test_a_keras_file_may_name_only_known_functions(module, name, registered, is_code):
    function = {"module": module, "class_name": "function", "config": name, "registered_name": registered}
    layer = {"module": "keras.layers", "class_name": "Activation", "config": {"activation": function}}
    assert bool(code_in({"class_name": "Sequential", "config": {"layers": [layer]}})) == is_code
