"""Reading PyTorch files: state dicts, training checkpoints, safetensors and whole modules."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, NoWeights, OptionError, summarize
from bndiag.formats.pytorch.inert_pickle import StandIn, Storage, StoredTensor, byte_order, member_reader, read_pickle
from bndiag.formats.pytorch.layers import extract_layers, unknown_parameters
from bndiag.formats.pytorch.weights import (
    ModuleInfo,
    Weights,
    from_module,
    from_state_dict,
    is_module,
    is_tensor,
    join,
    sole_attribute,
    to_array,
)
from bndiag.formats.safetensors_file import read_safetensors
from bndiag.formats.shards import shard_files
from bndiag.formats.sniff import Kind, damaged, sniff
from bndiag.graph.model import TRAINING_COUNTERS, Model
from bndiag.options.settings import Settings
from bndiag.records import Skipped
from bndiag.support.wording import some

_PREFERRED_KEYS = ("", "state_dict", "model_state_dict", "model", "net", "ema")
_MAX_WRAPPING = 3
"""How deep weights are looked for. A pickle can hold itself, so the search needs an end."""
_DTYPES = {5: "int64", 6: "float16", 7: "float32", 8: "float64", 13: "bfloat16"}  # torch.export's own numbers


def load_checkpoint(path: Path, kind: Kind, settings: Settings) -> Model:
    content = _read(path, kind, settings)
    entries = dict(_entries(content, "", ordered=kind not in ("safetensors", "json")))
    key, holder, weights = _choose(path, entries, settings.weights)
    assumptions: tuple[str, ...] = (f"the weights are the checkpoint's entry {key!r}",) if key else ()
    others = [other for other, (_, weights) in entries.items() if other != key and _has_statistics(weights)]
    others = [other for other in others if not key.startswith(join(other, ""))] if key not in entries else others
    skipped = [Skipped(f"entries {some(others)}", "choose one with --weights", "other-weights")] if others else []

    factory = None if settings.static else settings.factory
    if settings.factory and not factory:
        assumptions += (f"--static builds nothing, so the factory {settings.factory} is not called",)
    if factory or (is_module(holder) and not isinstance(holder, StandIn)):
        from bndiag.formats.pytorch.module import build, load_module

        module, prefix = holder, ""
        if factory:
            module, (prefix, *rivals) = build(factory, weights, path)
            assumptions += (f"the module's keys are those under {prefix!r}",) if prefix else ()
            skipped.extend(
                Skipped(f"the copy under {rival!r}", f"choose it with --weights {rival[:-1]}", "other-weights")
                for rival in rivals
            )
        model = replace(load_module(module, settings, str(path)), key_prefix=prefix)
    else:
        try:
            layers = extract_layers(weights, settings.assume_epsilon)
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise damaged(path, summarize(error)) from error
        if isinstance(content, Mapping) and "pytorch-lightning_version" in content:
            prefix = sole_attribute((layer.id for layer in layers), {k: v.shape for k, v in weights.tensors.items()})
            layers = tuple(replace(layer, name=layer.name.removeprefix(prefix)) for layer in layers)  # The ids keep it.
        model = Model(str(path), "pytorch", layers, weights.stored_format, weights=weights.floats)
        skipped += unknown_parameters(str(path), layers)
        if not settings.static:
            reason = "a state dict holds no architecture; pass --factory to run it"
            if weights.modules:
                reason = "running this file runs its code; pass --trust if you know where it came from"
            skipped.append(Skipped("drift and shares", reason, "not-run"))
    assumptions, counters = model.assumptions + assumptions, _counters(content, weights)
    return replace(model, assumptions=assumptions, skipped=(*model.skipped, *skipped), counters=counters)


def _counters(content: object, weights: Weights) -> dict[str, int]:
    """The step and epoch counters, which say how far training had come."""
    found: dict[str, Any] = {key: content.get(key) for key in TRAINING_COUNTERS} if isinstance(content, Mapping) else {}
    tracked = (value for key, value in weights.tensors.items() if key.endswith("num_batches_tracked"))
    found["num_batches_tracked"] = next(tracked, None)
    found |= {key: to_array(value).item() for key, value in found.items() if is_tensor(value) and not value.shape}
    return {key: value for key, value in found.items() if isinstance(value, int)}


def stored_weights(path: Path, kind: Kind, entry: str | None, pickled: bytes | None = None) -> Weights:
    """The weights that `load_checkpoint` would use, as they lie in the file."""
    return _choose(path, dict(_stored_entries(path, kind, pickled)), entry)[2]


def holds_weights(path: Path, kind: Kind) -> bool:
    return any(
        weights.modules or _has_statistics(weights) or any(".weight" in key for key in weights.tensors)
        for _, (_, weights) in _stored_entries(path, kind)
    )


def _stored_entries(path: Path, kind: Kind, pickled: bytes | None = None) -> Iterator[tuple[str, tuple[Any, Weights]]]:
    if kind == "safetensors":
        return _entries(read_safetensors(path), "", ordered=False)
    return _entries(read_pickle(path, zipped=kind != "pickle", pickled=pickled), "", ordered=True)


def _read(path: Path, kind: Kind, settings: Settings) -> object:
    if (shards := shard_files(path)) != [path]:
        parts = (_read_one(shard, sniff(shard), settings) for shard in shards)
        return {key: value for part in parts if isinstance(part, Mapping) for key, value in part.items()}
    return _read_one(path, kind, settings)


def _read_one(path: Path, kind: Kind, settings: Settings) -> object:
    if kind == "safetensors":
        return read_safetensors(path)
    if settings.trust:
        from bndiag.formats.pytorch.module import load_trusted

        return load_trusted(path, kind)
    return read_exported(path) if kind == "pt2" else read_pickle(path, zipped=kind != "pickle")


def _entries(content: object, key: str, *, ordered: bool, depth: int = 0) -> Iterator[tuple[str, tuple[Any, Weights]]]:
    """Every module and state dict in a checkpoint, with the keys that lead to it."""
    if isinstance(content, Weights):
        yield key, (None, content)
        return
    if is_module(content):
        yield key, (content, from_module(content))
        return
    if isinstance(content, StandIn):
        content = content.fields
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        return
    if any(isinstance(name, str) and is_tensor(value) for name, value in content.items()):
        yield key, (content, from_state_dict(content, ordered=ordered))
    for name, value in content.items() if depth < _MAX_WRAPPING else ():
        yield from _entries(value, join(key, str(name)), ordered=ordered, depth=depth + 1)


def _has_statistics(weights: Weights) -> bool:
    return any(key.endswith(("running_var", "_variance", "moving_var")) for key in weights.tensors)


def _choose(path: Path, entries: dict[str, tuple[Any, Weights]], wanted: str | None) -> tuple[str, Any, Weights]:
    """The name, the holder and the weights of the entry or the prefix of keys that the user named.

    By default it is the likeliest entry: one with statistics, under a usual key.
    """
    if not entries:
        raise NoWeights(f"{path}: holds no weights; give a state dict, a checkpoint or a module")

    def rank(key: str) -> tuple[bool, bool, int]:
        weights = entries[key][1]
        has_weights = bool(weights.modules) or any(name.endswith("weight") for name in weights.tensors)
        usual = _PREFERRED_KEYS.index(key) if key in _PREFERRED_KEYS else len(_PREFERRED_KEYS)
        return not _has_statistics(weights), not has_weights, usual

    keys = sorted(entries, key=rank)
    if wanted is None or wanted in entries:
        key = keys[0] if wanted is None else wanted
        return key, *entries[key]
    for key in keys:
        prefix = wanted.removeprefix(f"{key}.").rstrip(".")
        if not entries[key][1].modules and (part := entries[key][1].under(f"{prefix}.")).tensors:
            return join(key, prefix), None, part
    choices = some(repr(key) for key in keys)
    raise OptionError(
        ("weights", "ref-weights"),
        f"{path}: has no weights under {wanted!r}; --weights can be {choices}, or a prefix of the keys",
    )


def read_exported(path: Path) -> Weights:
    archive = zipfile.ZipFile(path)  # stays open for as long as a tensor refers to it
    root = archive.namelist()[0].partition("/")[0]
    if f"{root}/data/weights/model_weights_config.json" not in archive.namelist():
        raise BndiagError(
            f"{path}: this .pt2 form can only be loaded by running code; pass --trust if you know its source"
        )
    tensors = {}
    try:
        order = byte_order(archive)
        for folder in ("weights", "constants"):
            read = member_reader(path, archive, f"{root}/data/{folder}/")
            for key, entry in json.loads(read(f"model_{folder}_config.json"))["config"].items():
                meta = entry["tensor_meta"]
                if not entry["use_pickle"] and (dtype := _DTYPES.get(meta["dtype"])):
                    shape, strides = (tuple(int(n["as_int"]) for n in meta[part]) for part in ("sizes", "strides"))
                    storage = Storage(entry["path_name"], dtype, read, {}, order)
                    tensors[key] = StoredTensor(storage, int(meta["storage_offset"]["as_int"]), shape, strides, dtype)
        program = json.loads(member_reader(path, archive, f"{root}/")("models/model.json"))["graph_module"]
        modules = dict.fromkeys((key.rpartition(".")[0] for key in tensors), ModuleInfo(("Module",), {}))
        return Weights(tensors, modules | _batch_norms(program))
    except BndiagError:
        raise
    except Exception as error:  # json, zipfile and its decompressors each have their own
        raise damaged(path, summarize(error, 120)) from error


def _batch_norms(program: dict[str, Any]) -> dict[str, ModuleInfo]:
    """The epsilon and mode of each call, by the module that owns its variance."""
    buffers = (spec["buffer"] for spec in program["signature"]["input_specs"] if "buffer" in spec)
    keys, found = {buffer["arg"]["name"]: buffer["buffer_name"] for buffer in buffers}, {}
    for node in program["graph"]["nodes"]:
        arguments = {given["name"]: next(iter(given["arg"].values())) for given in node["inputs"]}
        variance = arguments.get("running_var")
        if isinstance(variance, dict) and (key := keys.get(variance.get("name"))):
            kind = "InstanceNorm" if "instance_norm" in node["target"] else "BatchNorm"
            attributes = {name: arguments.get(name) for name in ("eps", "training", "momentum")}
            found[key.rpartition(".")[0]] = ModuleInfo((kind,), attributes)
    return found
