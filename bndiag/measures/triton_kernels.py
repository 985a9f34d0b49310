"""The Triton kernels behind `fused`. Each reads its tensors once, and computes in float64."""

import triton
import triton.language as tl


@triton.jit
def batch_norm_rows(
    x_data: tl.tensor,
    y_data: tl.tensor,
    constants: tl.tensor,
    figures: tl.tensor,
    row_count: int,
    channel_count: int,
    length: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one channel of one sample. `fused.batch_norm_figures` names what is stored for each."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, channels = rows < row_count, rows % channel_count
    mean = tl.load(constants + channels)
    gain = tl.load(constants + channel_count + channels)
    bias = tl.load(constants + 2 * channel_count + channels)
    floor = tl.load(constants + 3 * channel_count + channels)
    squared_error = tl.zeros((ROWS, COLUMNS), tl.float64)
    squared_size = tl.zeros((ROWS, COLUMNS), tl.float64)
    worst = tl.zeros((ROWS, COLUMNS), tl.float64)
    scaled = tl.zeros((ROWS, COLUMNS), tl.float64)
    peak = tl.zeros((ROWS, COLUMNS), tl.float32)
    x_at_worst = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, length, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        places, inside = rows[:, None] * length + columns[None, :], live[:, None] & (columns < length)[None, :]
        x = tl.load(x_data + places, inside, 0).to(tl.float32)
        y = tl.load(y_data + places, inside, 0).to(tl.float32)
        exact = tl.where(inside, (x.to(tl.float64) - mean[:, None]) * gain[:, None] + bias[:, None], 0)
        error = tl.abs(y.to(tl.float64) - exact)
        squared_error += error * error
        squared_size += exact * exact
        # One over the power of two below the result, made by negating its exponent.
        exponent = tl.maximum(tl.abs(exact), floor[:, None]).to(tl.int64, bitcast=True) >> 52
        scaled = tl.maximum(scaled, error * ((2046 - exponent) << 52).to(tl.float64, bitcast=True))
        worse = inside & (error >= worst)
        worst, x_at_worst = tl.where(worse, error, worst), tl.where(worse, x, x_at_worst)
        peak = tl.maximum(peak, tl.abs(x))
    row_worst = tl.max(worst, 1)
    tied = (worst == row_worst[:, None]) & (tl.arange(0, COLUMNS) < length)[None, :]
    row_x = tl.max(tl.where(tied, x_at_worst, float("-inf")), 1).to(tl.float64)
    tl.store(figures + rows, tl.sum(squared_error, 1), live)
    tl.store(figures + row_count + rows, tl.sum(squared_size, 1), live)
    tl.store(figures + 2 * row_count + rows, row_worst, live)
    tl.store(figures + 3 * row_count + rows, tl.max(scaled, 1), live)
    tl.store(figures + 4 * row_count + rows, tl.max(peak, 1).to(tl.float64), live)
    tl.store(figures + 5 * row_count + rows, row_x, live)
    tl.store(figures + 6 * row_count + rows, (row_x - mean) * gain + bias, live)


@triton.jit
def batch_norm_columns(
    x_data: tl.tensor,
    y_data: tl.tensor,
    constants: tl.tensor,
    figures: tl.tensor,
    sample_count: int,
    channel_count: int,
    length: int,
    samples_each: int,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A column is one element of each of `samples_each` samples, so however small the maps, the reads are whole."""
    width, first = channel_count * length, tl.program_id(1) * samples_each
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < width
    channels = tl.where(live, columns // length, 0)
    mean = tl.load(constants + channels)
    gain = tl.load(constants + channel_count + channels)
    bias = tl.load(constants + 2 * channel_count + channels)
    floor = tl.load(constants + 3 * channel_count + channels).to(tl.int64, bitcast=True) >> 52
    squared_error = tl.zeros((COLUMNS,), tl.float64)
    squared_size = tl.zeros((COLUMNS,), tl.float64)
    worst = tl.zeros((COLUMNS,), tl.float64)
    scaled = tl.zeros((COLUMNS,), tl.float64)
    peak = tl.zeros((COLUMNS,), tl.float32)
    x_at_worst = tl.zeros((COLUMNS,), tl.float32)
    for sample in tl.range(first, tl.minimum(first + samples_each, sample_count), loop_unroll_factor=UNROLL):
        places = sample.to(tl.int64) * width + columns
        x = tl.load(x_data + places, live, 0).to(tl.float32)
        y = tl.load(y_data + places, live, 0).to(tl.float32)
        exact = (x.to(tl.float64) - mean) * gain + bias
        error = tl.abs(y.to(tl.float64) - exact)
        squared_error += error * error
        squared_size += exact * exact
        exponent = tl.maximum((exact.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 2047, floor.to(tl.int32))
        in_ulps = error * ((2046 - exponent).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        scaled = tl.where(in_ulps > scaled, in_ulps, scaled)
        worse = error >= worst
        worst, x_at_worst = tl.where(worse, error, worst), tl.where(worse, x, x_at_worst)
        peak = tl.maximum(peak, tl.abs(x))
    size = tl.num_programs(1).to(tl.int64) * width
    stored = figures + tl.program_id(1).to(tl.int64) * width + columns
    tl.store(stored, squared_error, live)
    tl.store(stored + size, squared_size, live)
    tl.store(stored + 2 * size, worst, live)
    tl.store(stored + 3 * size, scaled, live)
    tl.store(stored + 4 * size, peak.to(tl.float64), live)
    tl.store(stored + 5 * size, x_at_worst.to(tl.float64), live)
    tl.store(stored + 6 * size, (x_at_worst.to(tl.float64) - mean) * gain + bias, live)


@triton.jit
def join_slices(
    parts: tl.tensor, figures: tl.tensor, slices: int, channel_count: int, length: int, BLOCK: tl.constexpr
) -> None:
    """Reduces what the two kernels above have stored, as (figures, slices, channels, length), for one channel."""
    channel, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    size = tl.num_programs(0).to(tl.int64) * slices * length
    squared_error = tl.zeros((BLOCK,), tl.float64)
    squared_size = tl.zeros((BLOCK,), tl.float64)
    worst = tl.full((BLOCK,), -1, tl.float64)
    scaled = tl.zeros((BLOCK,), tl.float64)
    peak = tl.zeros((BLOCK,), tl.float64)
    worst_places = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, slices * length, BLOCK):
        at = (first + lanes).to(tl.int64)
        places, inside = (at // length * channel_count + channel) * length + at % length, at < slices * length
        squared_error += tl.load(parts + places, inside, 0)
        squared_size += tl.load(parts + size + places, inside, 0)
        error = tl.load(parts + 2 * size + places, inside, -1)
        worst, worst_places = tl.maximum(worst, error), tl.where(error > worst, places, worst_places)
        scaled = tl.maximum(scaled, tl.load(parts + 3 * size + places, inside, 0))
        peak = tl.maximum(peak, tl.load(parts + 4 * size + places, inside, 0))
    place = tl.sum(tl.where(lanes == tl.argmax(worst, 0), worst_places, 0))
    tl.store(figures + channel, tl.sum(squared_error))
    tl.store(figures + channel_count + channel, tl.sum(squared_size))
    tl.store(figures + 2 * channel_count + channel, tl.max(worst))
    tl.store(figures + 3 * channel_count + channel, tl.max(scaled))
    tl.store(figures + 4 * channel_count + channel, tl.max(peak))
    tl.store(figures + 5 * channel_count + channel, tl.load(parts + 5 * size + place))
    tl.store(figures + 6 * channel_count + channel, tl.load(parts + 6 * size + place))


@triton.jit
def difference_blocks(
    actual_data: tl.tensor,
    exact_data: tl.tensor,
    error_data: tl.tensor,
    figures: tl.tensor,
    size: int,
    KEEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each block: the squared error, the squared size, and the largest absolute actual value."""
    block = tl.program_id(0).to(tl.int64)
    places = block * BLOCK + tl.arange(0, BLOCK)
    actual = tl.load(actual_data + places, places < size, 0).to(tl.float32)
    exact = tl.load(exact_data + places, places < size, 0)
    error = actual.to(tl.float64) - exact
    if KEEP:
        tl.store(error_data + places, error.to(tl.float32), places < size)
    blocks = tl.num_programs(0)
    tl.store(figures + block, tl.sum(error * error))
    tl.store(figures + blocks + block, tl.sum(exact * exact))
    tl.store(figures + 2 * blocks + block, tl.max(tl.abs(actual)).to(tl.float64))


@triton.jit
def dot_blocks(wide_data: tl.tensor, narrow_data: tl.tensor, sums: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    places = block * BLOCK + tl.arange(0, BLOCK)
    narrow = tl.load(narrow_data + places, places < size, 0).to(tl.float64)
    tl.store(sums + block, tl.sum(tl.load(wide_data + places, places < size, 0) * narrow))
