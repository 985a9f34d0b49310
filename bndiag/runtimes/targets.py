"""Deciding where the actual run happens."""

from dataclasses import replace

from bndiag.errors import OptionError
from bndiag.graph.model import Model
from bndiag.numerics.formats import FORMATS
from bndiag.options.settings import INT8, Settings
from bndiag.runtimes.devices import CPU, choose_device
from bndiag.runtimes.original import OriginalRunner
from bndiag.runtimes.program import Runner, Target
from bndiag.runtimes.runtime import runtime_for


def candidate_targets(model: Model, settings: Settings) -> list[Target]:
    """The targets that the options allow, best first. Each says where it differs from what was asked."""
    if model.framework == "original":
        precision = model.source.description.precision
        return [Target(model.source.description.runtime, CPU, CPU, "fp32" if precision == INT8 else precision)]
    usual = "onnxruntime" if model.framework == "onnx" or settings.provider else "torch"
    backend = usual if settings.backend == "auto" else settings.backend
    if settings.precision == INT8 and not model.is_quantized:
        raise OptionError("precision", f"{model.path} is not quantised, so it cannot run in int8; drop --precision")
    best = choose_device(settings.device)
    precision = settings.float_precision or model.stored_format.name
    converted = FORMATS[precision].dtype != model.stored_format.dtype
    wanted = Target(backend, best, best, precision, converted, channels_last=settings.layout == "channels-last")
    runtime = runtime_for(wanted)
    if model.framework not in runtime.frameworks:
        option = "provider" if settings.provider else "backend"
        raise OptionError(option, f"{model.path}: {backend} runs only ONNX models; drop --{option}")
    wanted = runtime.settled(settings)
    if wanted.provider:
        if obstacle := runtime_for(wanted).obstacle(model):
            raise OptionError(
                "provider", f"{model.path} cannot run so with --provider {wanted.provider.name}, since {obstacle}"
            )
        return [_with_assumptions(wanted)]
    first, later = [], []
    for device in dict.fromkeys([wanted.device, CPU] if settings.device == "auto" else [wanted.device]):
        asked = replace(wanted, device=device)
        on_torch = _with_assumptions(replace(asked, backend="torch", exact_device=device))
        if backend == "torch":
            first.append(on_torch)
        elif obstacle := runtime_for(asked).obstacle(model):
            note = f"torch's kernels stand in for {backend}'s, since {obstacle}"
            first.append(replace(on_torch, assumptions=(note, *on_torch.assumptions), stands_in_for=backend))
        else:
            first.append(_with_assumptions(asked))
            later += [replace(on_torch, stands_in_for=backend)] if settings.backend == "auto" else []
    return first + later


def _with_assumptions(target: Target) -> Target:
    return replace(target, assumptions=runtime_for(target).assumptions())


def close_runner(model: Model) -> None:
    model.runners.clear()


def open_runner(model: Model, target: Target, seed: int) -> Runner:
    """Raises `CannotRun` if the backend does not load the model."""
    if model.framework == "onnx":
        from bndiag.runtimes.onnx.program import OnnxRunner

        if target not in model.runners:
            close_runner(model)
            model.runners[target] = OnnxRunner(model, target)
        return model.runners[target]
    if model.framework == "original":
        return OriginalRunner(model.source, target)
    from bndiag.runtimes.pytorch.program import TorchRunner

    return TorchRunner(model, target, seed)
