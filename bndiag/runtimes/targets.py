"""Deciding where the actual run happens."""

from dataclasses import replace

from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.numerics.formats import FORMATS
from bndiag.options.settings import Settings
from bndiag.runtimes.devices import CPU, choose_device
from bndiag.runtimes.onnxruntime.installation import onnxruntime_clash
from bndiag.runtimes.program import Runner, Target


def candidate_targets(model: Model, settings: Settings) -> list[Target]:
    """The targets that the options allow, best first. Each says where it departs from what was asked."""
    if settings.backend == "onnxruntime" and model.framework != "onnx":
        raise BndiagError(f"{model.path}: onnxruntime runs only ONNX models; drop --backend")
    best = choose_device(settings.device)
    precision = settings.precision or model.stored_format.name
    converted = FORMATS[precision].dtype != model.stored_format.dtype
    wants_onnxruntime = model.framework == "onnx" and settings.backend != "torch"
    first, later = [], []
    for device in [best, CPU] if settings.device == "auto" and best != CPU else [best]:
        target = Target("torch", device, device, precision, converted)
        if target.simulated:
            note = "TF32 is simulated, by rounding the operands of convolutions and matrix products"
            target = replace(target, assumptions=(note,))
        if not wants_onnxruntime:
            first.append(target)
        elif obstacle := _onnxruntime_obstacle(target, model):
            note = f"torch's kernels stand in for onnxruntime's, since {obstacle}"
            first.append(replace(target, assumptions=(note, *target.assumptions), stands_in=True))
        else:
            notes = tuple(filter(None, [onnxruntime_clash()]))
            first.append(replace(target, backend="onnxruntime", exact_device=best, assumptions=notes))
            later += [replace(target, stands_in=True)] if settings.backend == "auto" else []
    return first + later


def _onnxruntime_obstacle(target: Target, model: Model) -> str | None:
    if target.precision == "bf16":
        return "it has no bf16 batch norm"
    if target.converted and (model.stored_format.name, target.precision) != ("fp32", "fp16"):
        return f"it cannot convert {model.stored_format.name} to {target.precision}"
    if target.device == CPU and target.precision == "fp16":
        return "its CPU provider widens fp16 to fp32"
    return "its CPU provider has no TF32" if target.simulated else None


def open_runner(model: Model, target: Target, seed: int) -> Runner:
    """Raises `CannotRun` if the backend does not load the model."""
    if model.framework == "onnx":
        from bndiag.runtimes.onnx.program import OnnxRunner

        if target not in model.runners:
            model.runners.clear()
            model.runners[target] = OnnxRunner(model, target)
        return model.runners[target]
    from bndiag.runtimes.pytorch.program import TorchRunner

    return TorchRunner(model, target, seed)
