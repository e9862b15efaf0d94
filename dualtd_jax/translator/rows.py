"""Loading a different short row in each SIMD lane. A transpose beats a gather per column."""

from dataclasses import replace

from dualtd_jax.translator.code import Buffer, Code, Index, Ramp, Value, width_of


def differ_by_lane(code: Code, buffer: Buffer, index: tuple[Index, ...]) -> bool:
    """Whether `index` selects a fixed column of a short row that differs from lane to lane."""
    if not (index and isinstance(index[-1], int) and 1 < buffer.shape[-1] <= code.unrolled):
        return False
    vectors = [at for at in (*(at for at, _ in buffer.chosen), *index) if width_of(at) > 1]
    widths = {width_of(at) for at in vectors if isinstance(at, Value)}
    return buffer.strides[-1] == 1 and widths == {code.lanes}


def columns(code: Code, buffer: Buffer, row: tuple[Index, ...]) -> list[Value]:
    """Load each lane's row, and return one vector per column."""

    def of_lane(at: Index, lane: int) -> Index:
        return at if width_of(at) == 1 else code.shuffle(code.value(at), code.value(at), (lane,))

    def piece(lane: int, first: int) -> Value:
        own = replace(buffer, chosen=tuple((of_lane(at, lane), by) for at, by in buffer.chosen))
        count = min(code.lanes, buffer.shape[-1] - first)
        span = Ramp(first, count) if count > 1 else first
        return code.load(own, (*(of_lane(at, lane) for at in row), span))

    found = []
    for first in range(0, buffer.shape[-1], code.lanes):
        found += _interleaved(code, [piece(lane, first) for lane in range(code.lanes)])
    return found


def _interleaved(code: Code, rows: list[Value]) -> list[Value]:
    """Transpose a power-of-two number of rows, into vectors that list them column by column."""
    half = len(rows) // 2
    if not half:
        return rows
    merged = []
    upper, lower = _interleaved(code, rows[:half]), _interleaved(code, rows[half:])
    for first, second in zip(upper, lower, strict=True):
        starts = (at + side for at in range(0, first.width, half) for side in (0, first.width))
        picks = tuple(start + i for start in starts for i in range(half))
        for at in range(0, len(picks), code.lanes):
            merged.append(code.shuffle(first, second, picks[at : at + code.lanes]))
    return merged
