"""Runs steps.onnx, and exits with 1 if its result is not the expected one."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

TOLERANCE = 1e-6


def main(folder: Path) -> int:
    session = onnxruntime.InferenceSession(folder / "steps.onnx", providers=["CPUExecutionProvider"])
    inputs = zip(session.get_inputs(), np.load(folder / "inputs.npz").values(), strict=True)
    (actual,) = session.run(None, {declared.name: array for declared, array in inputs})
    expected = np.load(folder / "expected.npy")
    if actual.shape != expected.shape:
        sys.stdout.write(f"the result has the shape {actual.shape}; expected {expected.shape}\n")
        return 1
    errors = np.where(actual == expected, 0, np.abs(actual.astype(float) - expected))
    relative = np.linalg.norm(errors) / np.linalg.norm(expected[np.isfinite(expected)].astype(float))
    sys.stdout.write(f"onnxruntime {onnxruntime.__version__}: relative error {relative:.1e}\n")
    sys.stdout.write(
        f"at the worst element {actual.flat[errors.argmax()]}; expected {expected.flat[errors.argmax()]}\n"
    )
    return 0 if relative <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
