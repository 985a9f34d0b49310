"""Loading a Hugging Face model as a module in float32, with inputs that suit its configuration."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from bndiag.errors import BndiagError
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.pytorch.module import forward_signature, load_module
from bndiag.graph.model import InputSpec, Model
from bndiag.options.settings import Settings
from bndiag.support.wording import count, some

_CACHE_INPUT = re.compile(r"past_key_values\.(\d+)\.(key|value)")
_HIDDEN_STATES = {"last_hidden_state", "pooler_output", "token_embeddings"}
_WAVEFORM, _TOKENS = 16000, 24
"""The lengths of random inputs."""


def load_pretrained(
    source: Pretrained, settings: Settings, inputs: Collection[str] = (), outputs: Collection[str] = ()
) -> Model:
    """The names of the other side's `inputs` and `outputs` tell which part was exported, unless --weights does."""
    with source.loading("the model"):
        is_headless = not (settings.weights or "logits" in outputs or _HIDDEN_STATES.isdisjoint(outputs))
        module = timm_model(source) if source.is_timm else _transformers_model(source, is_headless)
        config, part = getattr(module, "config", None), settings.weights
        has_decoder = not inputs or any("decoder" in name for name in inputs) or len(inputs) > 2
        if (
            getattr(config, "is_encoder_decoder", False)
            and "decoder_input_ids" in _parameters(module)
            and not (part or has_decoder)
        ):
            part = next(path for path, child in module.named_modules() if child is module.get_encoder())
    if part:
        module = _part(module, part, source)
    module.register_forward_pre_hook(_with_cache, with_kwargs=True)
    model = load_module(module.eval(), settings, source.label)
    notes = [f"{source.label} runs as its {type(module).__name__}"] if part or is_headless else []
    if (stored := source.config.get("dtype") or source.config.get("torch_dtype")) not in (None, "float32"):
        notes.append(f"{source.label} is stored in {stored}, and runs in float32")
    return replace(_with_valid_inputs(model, module), assumptions=(*model.assumptions, *notes), is_pretrained=True)


def timm_model(source: Pretrained, pretrained: bool = True) -> Any:
    import timm

    return timm.create_model(
        f"{'hf-hub' if source.is_on_the_hub else 'local-dir'}:{source.name}", pretrained=pretrained
    )


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    import transformers

    logging = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _transformers_model(source: Pretrained, is_headless: bool) -> Any:
    with quiet_transformers() as transformers:
        architecture = next(iter(source.config.get("architectures") or ()), "")
        loader = getattr(transformers, architecture, None)
        is_built_in = isinstance(loader, type) and issubclass(loader, transformers.PreTrainedModel)
        remote = [
            key
            for key, name in source.config.get("auto_map", {}).items()
            if key.startswith("AutoModel") and str(name).endswith(architecture)
        ]
        if not source.trust and (
            (remote and not is_built_in)
            or _names_a_kernel(transformers.PretrainedConfig.get_config_dict(source.name)[0])
        ):
            raise BndiagError(f"{source.label} brings code of its own; pass --trust if you know where it came from")
        if is_headless or not is_built_in:
            loader = getattr(transformers, remote[0]) if remote and not is_headless else transformers.AutoModel
        options = {"dtype": torch.float32, "trust_remote_code": source.trust, "output_loading_info": True}
        module, report = loader.from_pretrained(source.name, **options)  # type: ignore[union-attr]
    missing = sorted(report["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        module.pooler = None  # A checkpoint with another head has none.
    elif missing:
        lacks = f"lacks {count(len(missing), 'tensor')} of its {type(module).__name__} ({some(missing, 2)})"
        raise BndiagError(f"{source.label} {lacks}, which would be random; save the whole model")
    return module


def _names_a_kernel(config: Any) -> bool:
    """transformers fetches and runs an implementation that is named as a repository."""
    entries = config.items() if isinstance(config, dict) else ()
    return any(("implementation" in key and "/" in str(value)) or _names_a_kernel(value) for key, value in entries)


def _parameters(module: torch.nn.Module) -> Collection[str]:
    return forward_signature(module).parameters


def _part(module: torch.nn.Module, path: str, source: Pretrained) -> Any:
    try:
        return module.get_submodule(path)
    except AttributeError:
        parts = some(name for name, _ in module.named_modules() if name and name.count(".") < 2)
        raise BndiagError(f"{source.label} has no part {path!r}; it has {parts}") from None


def _with_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An export takes each layer's keys and values as inputs of their own, and the module one object."""
    layers = sorted({int(found[1]) for name in kwargs if (found := _CACHE_INPUT.fullmatch(name))})
    if not layers:
        return None
    from transformers import DynamicCache

    cache = DynamicCache(config=module.config)
    for layer in layers:
        cache.update(kwargs[f"past_key_values.{layer}.key"], kwargs[f"past_key_values.{layer}.value"], layer)
    others = {name: value for name, value in kwargs.items() if not _CACHE_INPUT.fullmatch(name)}
    return args, others | {"past_key_values": cache, "use_cache": True}


def _with_valid_inputs(model: Model, module: Any) -> Model:
    """The main input, and a decoder's tokens, in the sizes and ranges that the configuration allows."""
    if timm_config := getattr(module, "pretrained_cfg", None):
        shape = (None, *timm_config["input_size"])
        return replace(model, inputs=(replace(model.inputs[0], shape=shape), *model.inputs[1:]))
    config, specs = (
        getattr(module, "config", None),
        {spec.name: spec for spec in (*model.inputs, *model.optional_inputs)},
    )
    side = getattr(config, "image_size", None)
    shapes = {
        "input_ids": (None, None),
        "pixel_values": (
            None,
            getattr(config, "num_channels", 3),
            *(side if isinstance(side, list | tuple) else (side, side)),
        ),
        "input_features": (
            None,
            getattr(config, "num_mel_bins", None),
            2 * getattr(config, "max_source_positions", 0) or None,
        ),
        "input_values": (None, _WAVEFORM),
        "decoder_input_ids": (None, _TOKENS),
    }
    main = next((name for name in specs if name in shapes), None)
    if main is None:
        return model
    for name in [main, "decoder_input_ids"] if "decoder_input_ids" in specs else [main]:
        tokens = getattr(config, "vocab_size", None) if name.endswith("_ids") else None
        specs[name] = InputSpec(
            name, "int64" if name.endswith("_ids") else "float32", shapes[name], guessed=True, tokens=tokens
        )
    required = {main, "decoder_input_ids"}
    return replace(
        model,
        inputs=tuple(spec for name, spec in specs.items() if name in required),
        optional_inputs=tuple(spec for name, spec in specs.items() if name not in required),
    )
