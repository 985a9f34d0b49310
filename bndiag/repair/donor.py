"""The reference as an ONNX file, from which steps can be copied."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_map

from bndiag.cases.batches import Batch, batches
from bndiag.errors import BndiagError, Unsupported, last_line
from bndiag.explain.comparison import compare
from bndiag.formats.onnx.graphs import all_nodes
from bndiag.formats.pytorch.module import forward_signature, users_code
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job
from bndiag.options.settings import Settings, no_progress
from bndiag.rules.evidence import Difference
from bndiag.runtimes.grafted import Graft
from bndiag.runtimes.pytorch.module_calls import Call, private_copy
from bndiag.sides.model import ModelSide

_DEFAULT_EXPORTER_SINCE = 18
"""torch's default exporter writes no older opset."""


class Donor:
    """A module, exported with the opset and the open sizes of the `model`.

    A recording holds the sizes and branches of one run, and an export does not. `grafts` are the model's differences
    from this export. Raises `Unsupported`.
    """

    def __init__(self, model: Model, batch: Batch, reference: ModelSide, inputs: Inputs, settings: Settings) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="bndiag-")
        path, run = Path(self._folder.name, "reference.onnx"), next(batches(reference.start(batch)[0]))
        try:
            with users_code(), _quietly():
                _export(reference.model.source, run.program.call, _open_axes(model, batch), model.source.opset, path)
            plain = replace(settings, ref_factory=None, ref_weights=None, ref_precision=None, ref_backend=None)
            outcome = compare(model, Job(model, inputs, replace(plain, progress=no_progress), path)).outcomes[0]
        except BndiagError as error:
            raise Unsupported(f"the reference's export cannot be used ({error})") from error
        except Exception as error:
            raise Unsupported(f"the reference cannot be exported ({last_line(error)})") from error
        assert outcome.correspondence is not None
        assert outcome.correspondence.reference.model is not None
        self.model: Model = outcome.correspondence.reference.model
        self.differences = outcome.differences

    def grafts_at(self, parts: Sequence[str]) -> list[Graft]:
        """Those of the differences that lie in one of these steps."""
        there = (
            difference
            for difference in self.differences
            if not set(parts).isdisjoint((*difference.parts, *difference.suspects))
        )
        return [graft for difference in there for graft in difference.grafts]

    def grafts_beside(self, known: Sequence[Difference]) -> list[Graft]:
        """Those that lie in none of the known differences. The two diffs can place one fault at different steps."""
        parts = {part for difference in known for part in (*difference.parts, *difference.suspects)}
        others = (
            difference for difference in self.differences if parts.isdisjoint((*difference.parts, *difference.suspects))
        )
        return [graft for difference in others for graft in difference.grafts]


def _open_axes(model: Model, batch: Batch) -> dict[tuple[int, ...], set[int]]:
    """The reference's inputs may have other names and another order, so they are known by their shapes."""
    found: dict[tuple[int, ...], set[int]] = {}
    for spec in model.inputs:
        axes = found.setdefault(tuple(batch.program.inputs[spec.name].shape), set())
        axes.update(axis for axis, size in enumerate(spec.shape or ()) if size is None)
    return found


def _export(module: torch.nn.Module, call: Call, axes: dict[tuple[int, ...], set[int]], opset: int, path: Path) -> None:
    module, call = private_copy(module).cpu(), call.map(lambda x: x.cpu())
    bound = forward_signature(module).bind(*call.args, **call.kwargs)

    def open_in(x: Any) -> dict[int, Any] | None:
        return dict.fromkeys(axes.get(tuple(x.shape), ()), torch.export.Dim.AUTO) if torch.is_tensor(x) else None

    options: dict[str, Any] = {}
    if opset < _DEFAULT_EXPORTER_SINCE:
        tensors = {name: x for name, x in {**bound.arguments, **call.kwargs}.items() if torch.is_tensor(x)}
        dynamic = {name: list(open_in(x) or ()) for name, x in tensors.items()}
        options = {"dynamo": False, "input_names": list(tensors), "dynamic_axes": dynamic}
    elif any(axes.values()):
        shapes = torch.export.ShapesCollection()
        tree_map(lambda x: open_in(x) and shapes.__setitem__(x, open_in(x)), (call.args, call.kwargs))
        options = {"dynamic_shapes": shapes.dynamic_shapes(module, call.args, call.kwargs)}
    with torch.inference_mode(False):
        torch.onnx.export(module, call.args, path, kwargs=call.kwargs, opset_version=opset, verbose=False, **options)
    if (
        opset < _DEFAULT_EXPORTER_SINCE
    ):  # It writes the axes of `movedim` as they were given, and ONNX has no negative ones.
        proto = onnx.load(path, load_external_data=False)
        for order in (
            attribute for node in all_nodes(proto.graph) for attribute in node.attribute if attribute.name == "perm"
        ):
            order.ints[:] = [axis % len(order.ints) for axis in order.ints]
        onnx.save(proto, path)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about a file that the user never sees."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            yield
    finally:
        logging.disable(level)
