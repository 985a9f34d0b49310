"""The part of a module that an ONNX file was exported from, where the whole keeps its state to itself."""

from dataclasses import replace

from bndiag.formats.pytorch.module import VARIADIC, forward_signature, load_module
from bndiag.graph.model import Model
from bndiag.options.settings import Settings


def exported_part(model: Model, export: Model, settings: Settings) -> Model:
    """The first child that takes as many tensors as the export and shares a name with it; or else the model itself.

    A scalar that the export only compares with a number, such as a sample rate, chooses among such parts.
    """
    if (model.framework, export.framework) != ("pytorch", "onnx") or model.source is None or model.is_pretrained:
        return model
    tensors = [spec for spec in export.inputs if spec.usual is None]
    scalars = {spec.name: spec.usual for spec in export.inputs if spec.usual is not None}
    parameters = forward_signature(model.source).parameters
    is_open = any(parameter.kind in VARIADIC for parameter in parameters.values())
    if is_open or len(parameters.keys() - scalars.keys()) >= len(tensors):
        return model
    for path, child in model.source.named_children():
        names = list(forward_signature(child).parameters) if hasattr(child, "forward") else []
        if len(names) == len(tensors) and any(spec.name in names and spec.name not in parameters for spec in tensors):
            specs = tuple(replace(spec, name=name, guessed=True) for name, spec in zip(names, tensors, strict=True))
            note = f"{model.path} does not take the inputs of {export.path}, so its part {path} runs"
            part = load_module(child, settings, model.path)
            return replace(part, inputs=specs, optional_inputs=(), assumptions=(note,), stands_for=scalars)
    return model
