"""bndiag fix"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bndiag
from bndiag.errors import BndiagError
from bndiag.options.settings import Progress
from bndiag.records import Report
from bndiag_cli.options import JUDGING, REFERENCE, REPORTING, RUNNING, Given, shares
from bndiag_cli.output import deliver


@shares(*REFERENCE, *RUNNING, *JUDGING, "thorough", *REPORTING)
def fix(
    model: Annotated[Path, typer.Argument(help="An ONNX file or a PyTorch checkpoint.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The copy to write.")] = None,
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Fit the running statistics to --input. Changes the function.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Verify the repair, and write nothing.")] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="KIND[:LAYER]", help="Leave out this repair, such as cancellation:bn1.")
    ] = None,
    keep_float: Annotated[
        int | None, typer.Option(metavar="N", help="Keep the best N tensors of a quantised or fp16 model in float.")
    ] = None,
    convert: Annotated[bool, typer.Option("--convert", help="Write the copy in --precision fp16 or bf16.")] = False,
    **shared: Any,
) -> None:
    """Write a repaired copy of a model, and prove it by running it.

    \b
    Examples:
      bndiag fix model.onnx -o half.onnx --precision fp16 --convert
      bndiag fix int8.onnx -o mixed.onnx --ref float.onnx --input samples/
      bndiag fix port.onnx -o fixed.onnx --ref tf_outputs.npz
      bndiag fix model.onnx -o fixed.onnx --recalibrate --input samples/
    """
    given, copy = Given(shared), output or Path(f"{model.stem}.fixed{model.suffix}")

    def work(progress: Progress) -> Report:
        if output is None and not dry_run:
            raise BndiagError("name the copy to write with -o OUT, or pass --dry-run")
        force = given.get("force", False)
        flags: dict[str, Any] = {"recalibrate": recalibrate, "force": force, "dry_run": dry_run, "progress": progress}
        flags |= {"keep_float": keep_float, "convert": convert}
        return bndiag.fix(model, copy, given.inputs, skip=skip or (), **given.keywords, **flags)

    deliver("fix", work, given, [model], [copy])
