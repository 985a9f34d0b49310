"""The functions that `bndiag` offers."""

from collections.abc import Mapping, Sequence
from typing import Any

from bndiag.errors import BndiagError
from bndiag.pipeline import expand, refusal, scan_model
from bndiag.records import Report
from bndiag.settings import Progress, Settings, no_progress


def scan(
    model: Any,
    inputs: Any = None,
    *,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    outputs: Sequence[str] = (),
    device: str = "auto",
    backend: str = "auto",
    precision: str | None = None,
    tolerance: float | None = None,
    assume_epsilon: float | None = None,
    factory: str | None = None,
    weights: str | None = None,
    trust: bool = False,
    static: bool = False,
    exact: bool = False,
    layer: str | None = None,
    progress: Progress = no_progress,
) -> Report:
    """Check a model's batch norms, and rank them by their share of the output's drift.

    `model` is a file, a folder, a live `nn.Module` (which is left unchanged), or a list of these.
    `inputs` is an array or tensor, a path, or a tuple or dict of them; without it they are made up.
    The keywords are the options of `bndiag scan`. `progress(task, done, total)` is called as the
    work goes on.

    Raises `BndiagError` if the job cannot be done. For a list or a folder, a model that cannot be
    scanned gets the status "error" instead, and the others are still scanned.
    """
    settings = Settings(
        shapes=shape if isinstance(shape, Mapping) else {"": shape} if shape else {},
        seed=seed,
        batch_size=batch_size,
        outputs=[outputs] if isinstance(outputs, str) else outputs,
        device=device,
        backend=backend,
        precision=precision,
        tolerance=tolerance,
        assume_epsilon=assume_epsilon,
        factory=factory,
        weights=weights,
        trust=trust,
        static=static,
        exact=exact,
        layer=layer,
        progress=progress,
    )
    sources = list(expand(model if isinstance(model, list | tuple) else [model]))
    if not sources:
        raise BndiagError("no model was given")
    reports = []
    for done, source in enumerate(sources):
        if len(sources) > 1:
            progress("models", done, len(sources))
        try:
            reports.append(scan_model(source, inputs, settings))
        except BndiagError as error:
            if source is model:
                raise
            reports.append(refusal(source, error))
    return Report(command="scan", models=tuple(reports))
