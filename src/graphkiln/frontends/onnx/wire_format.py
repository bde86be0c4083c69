"""Scans protobuf's wire format to take the weights out before parsing, which would copy each of them twice."""

from collections.abc import Iterator

_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 5, 9))  # keys of fields that have a length
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 1 << 18


class _Unusual(Exception):
    """Raised for bytes that are left to protobuf's parser, because they look invalid or it is quicker on them."""


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise _Unusual


def _field(key: int, parts: list[bytes | memoryview]) -> bytes:
    length = sum(map(len, parts))
    return b"".join([bytes([key, *(length >> shift & 127 | 128 for shift in range(0, 28, 7)), length >> 28]), *parts])


def without_weights(model: memoryview) -> tuple[bytes | memoryview, list[memoryview | None]]:
    """The rest of the model, and the raw data of each of the main graph's initializers, or of none."""
    weights: list[memoryview | None] = []
    budget = iter(range(_MOST_FIELDS))

    def fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
        """Each field's key, content and whole."""
        end = 0
        while (start := end) < len(data):
            key, at = _varint(data, start)
            if key & 7 in (0, 2):
                value, at = _varint(data, at)
                end = at + value * (key & 7 == 2)
            else:
                end = at + _FIXED_BYTES.get(key & 7, len(data))
            if end > len(data) or next(budget, None) is None:
                raise _Unusual
            yield key, data[at:end], data[start:end]

    def tensor(data: memoryview) -> bytes:
        parts = list(fields(data))
        weights.append(next((content for key, content, _ in reversed(parts) if key == _RAW_DATA), None))
        return _field(_INITIALIZER, [whole for key, _, whole in parts if key != _RAW_DATA])

    def graph(data: memoryview) -> bytes:
        return _field(_GRAPH, [tensor(part) if key == _INITIALIZER else whole for key, part, whole in fields(data)])

    try:
        return b"".join([graph(part) if key == _GRAPH else whole for key, part, whole in fields(model)]), weights
    except _Unusual:
        return model, []
