"""The probes as files, for a kernel in another language. docs/probe.md describes the folder."""

import json
from pathlib import Path

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.dumps.array_files import read_shaped
from bndiag.formats.sniff import sniff
from bndiag.numerics.batch_norm import PARAMETER_NAMES
from bndiag.numerics.formats import Array, numpy_dtype
from bndiag.probing.cases import ProbeCase, all_cases, answers
from bndiag.probing.children import probe_report
from bndiag.probing.judging import GRADIENTS, Results, judge, not_run
from bndiag.records import Probe, Report
from bndiag.support.files import atomic_folder, check_free_folder
from bndiag.support.wording import decode
from bndiag.version import __version__

PROBE_VERSION = 1
INDEX_NAME = "probes.json"
_TENSORS = ("x", "y", "gradient", "grad_x")
_RESULTS = ("y", "x", "running_mean", "running_variance", "saved_mean", "saved_inverse_std", *GRADIENTS)


def _dtype(case: ProbeCase, name: str) -> str:
    return case.dtype if name in _TENSORS or case.dtype == "float64" else "float32"


def _is_last(case: ProbeCase, name: str) -> bool:
    return name in _TENSORS and case.layout == "channels_last"


def _write(case: ProbeCase, folder: Path, arrays: dict[str, Array], dtype: str | None = None) -> None:
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        stored = np.moveaxis(array, 1, -1) if _is_last(case, name) else array
        stored = np.ascontiguousarray(stored).astype(numpy_dtype(dtype or _dtype(case, name)))
        stored.tofile(folder / f"{name}.bin")
        np.save(folder / f"{name}.npy", stored.astype(np.float32) if stored.dtype.name == "bfloat16" else stored)


def export(path: Path) -> int:
    """Returns the number of cases."""
    check_free_folder(path)
    index = []
    with atomic_folder(path) as folder:
        for case in all_cases():
            parameters = ("scale", "bias") if case.mode == "batch" else PARAMETER_NAMES
            inputs = {name: getattr(case, name) for name in ("x", *parameters, "gradient")}
            _write(case, folder / case.key, {name: array for name, array in inputs.items() if array is not None})
            expected = {name: answer.value for name, answer in answers(case).items()}
            _write(case, folder / case.key / "expected", expected, "float64")
            (folder / case.key / "actual").mkdir()
            shape = (np.moveaxis(case.x, 1, -1) if _is_last(case, "x") else case.x).shape
            fields = {name: getattr(case, name) for name in ("name", "dtype", "layout", "mode", "epsilon", "momentum")}
            index.append({"folder": case.key, **fields, "shape": shape, "parameter_dtype": _dtype(case, "scale")})
        (folder / INDEX_NAME).write_text(json.dumps({"version": PROBE_VERSION, "cases": index}, indent=1) + "\n")
    return len(index)


def _read(case: ProbeCase, folder: Path, name: str) -> Array | None:
    if (file := folder / f"{name}.npy").is_file():
        (array,) = read_shaped(file, "npy", file.stem).values()
    elif (file := folder / f"{name}.bin").is_file():
        content, dtype = file.read_bytes(), numpy_dtype(_dtype(case, name))
        array = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
    else:
        return None
    if name in _TENSORS and array.size == case.x.size and _is_last(case, name):
        array = np.moveaxis(array.reshape(np.moveaxis(case.x, 1, -1).shape), -1, 1)
    return array.astype(np.float64)


def check(path: Path) -> Report:
    sniff(path / INDEX_NAME)
    try:
        version = json.loads(decode((path / INDEX_NAME).read_bytes()))["version"]
    except (ValueError, LookupError, TypeError):
        version = None
    if version != PROBE_VERSION:
        raise BndiagError(f"{path}: not a folder that this bndiag's `probe --export` wrote; export it again")
    probes: list[Probe] = []
    for case in all_cases():
        found = {name: _read(case, path / case.key / "actual", name) for name in _RESULTS}
        arrays = {name: array for name, array in found.items() if array is not None}
        if "y" in arrays:
            probes += judge(case, Results("files", arrays), "files", "unknown")
        else:
            probes += not_run(case, "files", "unknown", "no actual/y.bin or actual/y.npy was written")
    return probe_report(probes, {"bndiag": __version__})
