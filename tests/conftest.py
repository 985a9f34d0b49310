import gc
import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

from bndiag_cli.main import main

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
# On a busy machine, a line of progress would come between the lines that tests count.
os.environ["BNDIAG_NO_PROGRESS"] = "1"
# The libraries make millions of objects, which the collector would walk again and again.
gc.set_threshold(200_000)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)

    @property
    def model(self):
        return self.json["models"][0]

    @property
    def words(self):
        """Standard output with its line breaks and padding folded."""
        return " ".join(self.out.split())

    def assert_refused(self, *words):
        assert self.status == 2
        assert len(self.err.splitlines()) == 1
        assert "internal error" not in self.err
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, as on a pipe of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("BNDIAG_DEBUG", "FORCE_COLOR", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main([str(each) for each in arguments])
        return Result(end.value.code, *capsys.readouterr())

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import onnxruntime
        import torch

        if not (torch.cuda.is_available() and "CUDAExecutionProvider" in onnxruntime.get_available_providers()):
            pytest.exit("the tests marked gpu need CUDA in both torch and onnxruntime", returncode=2)
