"""Text files as inputs. A table's rows are its samples, so its width must suit the model."""

import math
from collections.abc import Mapping, Sequence

from bndiag.cases.fitting import is_input_name
from bndiag.errors import BndiagError
from bndiag.formats.dumps.dump import Dump
from bndiag.graph.model import InputSpec
from bndiag.numerics.formats import Array
from bndiag.support.wording import count, some, spell_shape


def input_runs(dump: Dump, specs: Sequence[InputSpec]) -> list[Mapping[str, Array]]:
    """The dump's runs, with each table in the shape of the input that it fits. One row or one column stays flat."""
    tables = {name: rows for name, rows in dump.row_lengths.items() if len(rows) > 1 and max(rows) > 1}
    runs: list[Mapping[str, Array]] = []
    for run in dump.runs:
        shaped = {name: _as_samples(run[name], tables[name], specs) for name in tables}
        for name, array in shaped.items():
            if array is None and (len(run) == 1 or is_input_name(name, specs)):
                raise _misfit(dump.path, tables[name], specs)
        runs.append({name: array for name, array in (run | shaped).items() if array is not None})
    return runs


def _as_samples(values: Array, rows: Sequence[int], specs: Sequence[InputSpec]) -> Array | None:
    """A row holds a whole sample, or its last axes, as `numpy.savetxt` needs them for an image."""
    is_rectangular = len(set(rows)) == 1
    has_open_shape = False
    with_samples = [spec for spec in specs if spec.shape is None or len(spec.shape) > 1]
    if not with_samples:
        return values
    for spec in with_samples:
        sample = [size or 0 for size in (spec.shape or (None, None))[1:]]
        widths = {math.prod(sample[axis:]) for axis in range(len(sample))}
        if is_rectangular and all(sample) and rows[0] in widths and values.size % math.prod(sample) == 0:
            return values.reshape(-1, *sample)
        has_open_shape |= spec.guessed or not all(sample)
    return values.reshape(len(rows), -1) if is_rectangular and has_open_shape else None


def _misfit(path: str, rows: Sequence[int], specs: Sequence[InputSpec]) -> BndiagError:
    columns = count(rows[0], "column") if len(set(rows)) == 1 else f"{min(rows)} to {max(rows)} columns"
    takes = some(f"{spec.name} {spell_shape(spec.shape or ())}" for spec in specs)
    return BndiagError(
        f"{path}: the table has {count(len(rows), 'row')} of {columns}, and the model takes {takes}; "
        "give each sample one row, without a column of labels"
    )
