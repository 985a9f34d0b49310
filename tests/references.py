"""A random graph as each kind of other side, and how far two lists of outputs are apart."""

import numpy as np
import onnx

from bndiag.commands.dump import record
from bndiag.formats import load_model
from bndiag.formats.dumps.writing import write_npz
from bndiag.options.settings import Settings


def other_side(graph, kind, folder):
    """The keywords of `compare` that make this graph the other side."""
    onnx.save(graph.model(), path := folder / "reference.onnx")
    if kind == "model":
        return {"inputs": graph.x, "ref": path}
    if kind == "bndiag dump":
        write_npz(record(load_model(path, Settings()), graph.x, "all", Settings(device="cpu")), folder / "dump.npz")
        return {"ref": folder / "dump.npz"}
    names = [node.output[0] for node in graph.nodes if node.output[0] not in graph.outputs]
    inner = [each for each in graph.run(graph.x, *names) if each.dtype == np.float32 and each.ndim > 1]
    inner = [] if kind == "outputs" else inner[1::3] if kind == "some" else inner
    arrays = {"input": graph.x} | {f"layer_{number}": each for number, each in enumerate(inner)}
    for number, array in enumerate(graph.deployed()):
        arrays[f"layer_{len(arrays)}" if kind == "anonymous" else f"output_{number}"] = array
    if kind == "channel-last":
        arrays = {key: np.moveaxis(each, 1, -1) if each.ndim == 4 else each for key, each in arrays.items()}
    if kind == "folder":
        (folder / "dump").mkdir()
        for key, array in arrays.items():
            np.save(folder / "dump" / key, array)
        return {"ref": folder / "dump"}
    return {"actual" if kind == "actual" else "ref": arrays}


def error(actual, expected, labels=0):
    """As docs/method.md has it for a Sigmoid, which is the most lenient.

    Inf for another shape, or more other `labels`.
    """
    if actual.shape != expected.shape or actual.dtype.kind != expected.dtype.kind:
        return np.inf
    if actual.dtype.kind != "f":
        return np.inf if np.sum(actual != expected) > (1 + labels * actual.size) * bool(labels) else 0
    floor = 0.1 * expected.size**0.5 if ((actual >= 0) & (actual <= 1)).all() else 1e-30
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            np.linalg.norm(actual - expected.astype(float)) / max(np.linalg.norm(expected), floor), nan=np.inf
        )


def worst_error(actual, expected, labels=0):
    return (
        max(error(*pair, labels) for pair in zip(actual, expected, strict=True))
        if len(actual) == len(expected)
        else np.inf
    )
