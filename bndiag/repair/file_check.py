"""Checking that a written ONNX file is as valid as the original."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from bndiag.errors import CannotRun, summarize
from bndiag.graph.model import Model
from bndiag.repair.request import Disproved, Proof
from bndiag.runtimes.devices import CPU

Objections = dict[str, str]
"""The messages of a check, each by what is left of it without the names of nodes and files."""


def check_file(original: Model, proof: Proof, path: Path, must_load: bool = True) -> None:
    """Raises `Disproved`. A failure is excused only if the original fails for the same reason."""
    _check_claim(original, proof, path, "passes the ONNX checker", _checker_objections)
    if must_load and original.source.crashes_onnxruntime:
        proof.not_proved.append("that it loads in onnxruntime (the original would crash it)")
    elif must_load:
        _check_claim(original, proof, path, "loads in onnxruntime", _runtime_objections)


def _check_claim(original: Model, proof: Proof, path: Path, claim: str, check: Callable[[Path], Objections]) -> None:
    if not (objections := check(path)):
        proof.proved.append(f"it {claim}")
        return
    known = check(Path(original.path))
    for message in (message for reason, message in objections.items() if reason not in known):
        raise Disproved(
            f"the copy no longer {claim}: {message}" if not known else f"the copy has a new fault: {message}"
        )
    proof.not_proved.append(f"that it {claim} (nor does the original)")


def _keyed(messages: Iterator[str], path: Path) -> Objections:
    names = rf"{re.escape(str(path))}|node name: [^)]*|[Nn]ame: ?\S*|Node ?\([^)]*\)|'[^']*'"
    return {re.sub(names, "", message): summarize(Exception(message), 160) for message in messages}


def _checker_objections(path: Path) -> Objections:
    return _keyed(_checker_messages(path), path)


def _checker_messages(path: Path) -> Iterator[str]:
    """The checker stops at its first objection, so each node and the shapes are then checked apart."""
    import onnx

    errors = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
    try:
        onnx.checker.check_model(path, full_check=True)
        return
    except onnx.checker.ValidationError as error:
        yield str(error).partition("\n")[0]
    except onnx.shape_inference.InferenceError:
        pass
    model, context = onnx.load(path, load_external_data=False), onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {opset.domain: opset.version for opset in model.opset_import}
    for node in model.graph.node:
        try:
            if not any(attribute.HasField("g") or attribute.HasField("t") for attribute in node.attribute):
                onnx.checker.check_node(node, context)
        except errors as error:
            yield f"{node.op_type}: " + str(error).partition("\n")[0]
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except errors as error:
        yield from filter(None, str(error).splitlines())


def _runtime_objections(path: Path) -> Objections:
    from bndiag.runtimes.onnxruntime.session import Session

    try:
        Session(path, CPU, optimize=True)
    except CannotRun as error:
        return _keyed(iter([str(error)]), path)
    return {}
