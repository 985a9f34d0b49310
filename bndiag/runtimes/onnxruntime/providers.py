"""onnxruntime's execution providers: those that it was built with, and plug-ins."""

import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bndiag.errors import BndiagError, OptionError, summarize
from bndiag.options.runtimes import Provider
from bndiag.options.settings import Settings
from bndiag.runtimes import devices

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
ON_CUDA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
"""Their tensors lie on an NVIDIA GPU, and the CUDA provider takes the nodes that the others leave."""
_PLUG_IN_PACKAGE = re.compile(r"onnxruntime_(?:ep_)?(\w+)")
_BUILDS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-migraphx")
"""The distributions that all install the package `onnxruntime`."""


def short_name(name: str) -> str:
    return name.removesuffix("ExecutionProvider")


def _key(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").removesuffix("executionprovider")


def chosen_provider(settings: Settings) -> tuple[Provider, torch.device]:
    """The provider that --provider names, under its full name, and the device that holds its tensors."""
    provider = Provider.parse(settings.provider or "")
    if provider.library and not settings.trust:
        raise BndiagError(f"{provider.library} is a program; pass --trust if you know where it came from")
    provider = available(provider)
    if provider.name not in ON_CUDA:
        if settings.device.startswith("cuda"):
            raise OptionError(
                ("provider", "device"),
                f"--provider {provider.name} does not run on --device {settings.device}; drop one",
            )
        return provider, devices.CPU
    index = dict(provider.options).get("device_id", settings.device.partition(":")[2] or "0")
    if settings.device not in ("auto", "cuda", f"cuda:{index}") or not index.isdecimal():
        raise OptionError(
            ("provider", "device"),
            f"--provider {settings.provider} does not run on --device {settings.device}; drop one",
        )
    if problem := devices.gpu_problem(int(index)):
        raise OptionError("provider", f"--provider {provider.name}: no working CUDA GPU ({problem})")
    return provider, torch.device("cuda", int(index))


def available(provider: Provider) -> Provider:
    """Returns the provider under its full name. A plug-in is registered first."""
    library = provider.library or (None if _full_name(provider.name) else _packaged_library(provider.name))
    if library:
        _register(provider.name, str(Path(library).resolve()))
    if name := _full_name(provider.name):
        return replace(provider, name=name)
    if library:
        raise OptionError(
            "provider", f"--provider {provider.name}: {library} finds no device for a provider of that name"
        )
    raise OptionError(
        "provider",
        f"--provider {provider.name} is not installed; this onnxruntime has {', '.join(map(short_name, _names()))}",
    )


def _names() -> list[str]:
    import onnxruntime

    with_devices = [device.ep_name for device in onnxruntime.get_ep_devices()]
    return list(dict.fromkeys([*onnxruntime.get_available_providers(), *with_devices]))


def _full_name(name: str) -> str | None:
    return next((full for full in _names() if _key(full) == _key(name)), None)


def _packaged_library(name: str) -> str | None:
    for module in pkgutil.iter_modules():
        if (found := _PLUG_IN_PACKAGE.fullmatch(module.name)) and _key(found[1]) == _key(name):
            with suppress(ImportError, AttributeError, OSError):
                return str(importlib.import_module(module.name).get_library_path())
    return None


@cache
def _register(name: str, library: str) -> None:
    import onnxruntime

    try:
        onnxruntime.register_execution_provider_library(name, library)
    except Exception as error:  # onnxruntime's errors have no common base
        raise OptionError(
            "provider", f"--provider {name}: onnxruntime does not load {library} ({summarize(error)})"
        ) from error


def add_providers(session_options: Any, provider: Provider, cuda: Mapping[str, object]) -> list[Any] | None:
    """The `providers` of a session; or None for a plug-in, which goes into its options instead.

    `cuda` has bndiag's own options for the CUDA provider.
    """
    import onnxruntime

    options = dict(provider.options)
    if provider.name not in onnxruntime.get_available_providers():  # which lists only those that it was built with
        own = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider.name]
        session_options.add_provider_for_devices(own[:1], options)
        return None
    if provider.name == CUDA:
        return [(CUDA, {**cuda, **options}), CPU]
    if provider.name in ON_CUDA:
        return [(provider.name, {"device_id": cuda["device_id"], **options}), (CUDA, dict(cuda)), CPU]
    return [(provider.name, options)] + ([] if provider.name == CPU else [CPU])


@cache
def onnxruntime_clash() -> str | None:
    """Its builds install into one folder and declare no conflict, so the later one decides what works."""
    by_folder = defaultdict(list)
    for name in _BUILDS:
        with suppress(metadata.PackageNotFoundError):
            build = metadata.distribution(name)
            by_folder[build.locate_file("")].append((name, build.version))
    builds = max(by_folder.values(), key=len, default=[])
    if len(builds) < 2:  # In two folders, one merely hides the other.
        return None
    return (
        f"{' and '.join(f'{name} {version}' for name, version in builds)} are both installed, "
        f"and overwrite each other; run `pip uninstall -y {' '.join(dict(builds))} && pip install {builds[-1][0]}`"
    )
