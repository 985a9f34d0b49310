"""A DataLoader as inputs. It is read once, into temporary files, since it may shuffle or augment."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.errors import BndiagError, summarize
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.graph.model import Model
from bndiag.numerics.formats import Array

LABEL_NAMES = ("labels", "label", "y", "targets", "target", "y_true", "classes")


@dataclass(frozen=True)
class LoadedBatches:
    """Each file holds one batch's tensors under these `keys`, which are names or positions."""

    files: Sequence[Path]
    keys: Sequence[str | int]

    def _label_key(self, model: Model) -> str | int | None:
        """A dict names its labels. In a tuple they come last, unless the model could take that and it is no classes."""
        taken = _input_names(model)
        if any(isinstance(key, str) for key in self.keys):
            return next((key for key in self.keys if str(key).lower() in LABEL_NAMES and key not in taken), None)
        place = next(
            (place for place in range(len(model.inputs), len(self.keys)) if self._are_classes(place)), len(taken)
        )
        return min(place, len(taken)) if min(place, len(taken)) in self.keys else None

    def _are_classes(self, place: int) -> bool:
        array = _read(self.files[0]).get(place)
        return array is not None and array.ndim == 1 and array.dtype.kind in "iu" and place == len(self.keys) - 1

    def inputs(self, file: Path, model: Model) -> dict[str, Array]:
        arrays, labels = _read(file), self._label_key(model)
        names = _input_names(model)[: labels if isinstance(labels, int) else None]
        by_position = {name: arrays[place] for place, name in enumerate(names) if place in arrays}
        return by_position | {key: array for key, array in arrays.items() if isinstance(key, str) and key != labels}

    def labels(self, model: Model) -> Array | None:
        found = [_read(file)[key] for file in self.files] if (key := self._label_key(model)) is not None else []
        return np.concatenate(found) if len({array.shape[1:] for array in found}) == 1 and found[0].ndim else None

    def notes(self, model: Model) -> tuple[str, ...]:
        place, names = self._label_key(model), _input_names(model)
        if isinstance(place, int) and place < len(names):
            return (f"the DataLoader's last item is taken for labels; to pass it as {names[place]}, yield dicts",)
        return ()


def _input_names(model: Model) -> list[str]:
    return list(dict.fromkeys(spec.name for spec in (*model.inputs, *model.optional_inputs)))


def _read(file: Path) -> dict[Any, Array]:
    import torch

    return {key: to_array(tensor) for key, tensor in torch.load(file, weights_only=True, mmap=True).items()}


def read_once(inputs: Any, labels: object = None) -> Any:
    """Any other inputs are returned as they are. `labels` are those that were given beside them."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(inputs, torch.utils.data.DataLoader):
        return inputs
    sampler = getattr(inputs.batch_sampler, "sampler", inputs.batch_sampler or inputs.sampler)
    is_in_order = isinstance(sampler, torch.utils.data.SequentialSampler) or isinstance(
        inputs.dataset, torch.utils.data.IterableDataset
    )
    if labels is not None and not is_in_order:
        raise BndiagError("the DataLoader may shuffle, so labels= would not fit its samples; let it yield the labels")
    folder, files, keys = tempfile.mkdtemp(prefix="bndiag-"), list[Path](), list[str | int]()
    weakref.finalize(loaded := LoadedBatches(files, keys), shutil.rmtree, folder, ignore_errors=True)
    try:
        for batch in inputs:
            items = batch if isinstance(batch, Mapping | list | tuple) else [batch]
            named = dict(items) if isinstance(items, Mapping) else dict(enumerate(items))
            first = named.get(0)
            if isinstance(first, Mapping | list | tuple):  # The inputs come together, before the labels.
                named = {**(first if isinstance(first, Mapping) else dict(enumerate(first))), "labels": named.get(1)}
            tensors = {key: torch.as_tensor(item).cpu().clone() for key, item in named.items() if is_tensor(item)}
            keys[:] = [key for key in (keys if files else tensors) if key in tensors]
            files.append(Path(folder, f"{len(files)}.pt"))
            torch.save(tensors, files[-1])
    except Exception as error:
        raise BndiagError(f"the DataLoader failed: {type(error).__name__}: {summarize(error)}") from error
    if not keys:
        raise BndiagError("the DataLoader gives no tensors; each batch must be a tensor, or a tuple or dict of them")
    return loaded
