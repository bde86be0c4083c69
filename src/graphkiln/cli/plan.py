"""`graphkiln plan`: places the buffers of a CSV file in MiniMalloc's format."""

import csv
import io
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graphkiln.memory.checker import check_placement
from graphkiln.memory.offsets import THOROUGH, Buffer, Placement, lower_bound, place

DID_NOT_FIT, BAD_INPUT = 1, 2

MAX_FILE_BYTES = 16 << 20
MAX_BUFFERS = 50_000
MAX_SIZE = 1 << 44  # The sum of all sizes then stays well inside 64 bits.

_COLUMNS = ("id", "lower", "upper", "size")
# A spreadsheet may add ".0" or ".00", but ".000" could be a thousands separator, and 1.2E+11 has lost digits.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:\.00?)?")


class CsvError(ValueError):
    """A file that does not describe buffers."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    buffers: list[Buffer]


def run_plan(options: Namespace) -> None:
    path, capacity = options.file, options.capacity
    try:
        table = read_table(path)
    except (CsvError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        print(f"graphkiln plan: {path}: {reason}", file=sys.stderr)
        raise SystemExit(BAD_INPUT) from None
    placement, bound = solve(table.buffers, capacity), lower_bound(table.buffers)
    _print_table(table, placement)
    print(f"height {placement.height}, lower bound {bound}", file=sys.stderr)
    if capacity is not None and placement.height > capacity:
        verdict = "No placement can fit" if bound > capacity else "The search found no placement that fits"
        print(f"{verdict} the capacity of {capacity}.", file=sys.stderr)
        raise SystemExit(DID_NOT_FIT)


def solve(buffers: list[Buffer], capacity: int | None) -> Placement:
    placement = place(buffers, alignment=1, capacity=capacity, effort=THOROUGH)
    check_placement(buffers, placement, alignment=1)
    return placement


def _print_table(table: Table, placement: Placement) -> None:
    kept = [position for position, name in enumerate(table.header) if name.lower() != "offset"]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row, offset in zip([table.header, *table.rows], ["offset", *placement.offsets], strict=True):
        writer.writerow([*(row[position] for position in kept), offset])


def read_table(path: Path) -> Table:
    records = _records(_read_text(path))
    header_line, header = next(records)
    names = [name.lower() for name in header]
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise CsvError(f"line {header_line}: there are two columns named {name}")
    table = Table(header, [], [])
    for line, cells in records:
        if len(table.rows) == MAX_BUFFERS:
            raise CsvError(f"line {line}: there are more than {MAX_BUFFERS:,} buffers, which is the limit")
        if len(cells) > len(header):
            raise CsvError(f"line {line}: there are {len(cells)} cells, but only {len(header)} columns")
        row = cells + [""] * (len(header) - len(cells))
        try:
            table.buffers.append(_buffer(dict(zip(names, row, strict=True))))
        except CsvError as error:
            raise CsvError(f"line {line}: {error}") from None
        table.rows.append(row)
    return table


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise CsvError(f"the file is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CsvError(f'line {line}: the text is not UTF-8; save the file as "CSV UTF-8"') from None


def _records(text: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of the header, then of each row below it that is not blank."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise CsvError(f"line {line}: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The index of the header, which may lie under a title, and its delimiter."""
    for index, line in enumerate(lines[:100]):
        for delimiter in ",;\t":
            if set(_COLUMNS) <= {name.strip().strip('"').strip() for name in line.lower().split(delimiter)}:
                return index, delimiter
    raise CsvError(f"found no header with the columns {', '.join(_COLUMNS)}")


def _buffer(cells: dict[str, str]) -> Buffer:
    def number(column: str) -> int:
        if match := _WHOLE_NUMBER.fullmatch(cells[column]):
            return int(match[1])
        raise CsvError(f"{column} is {cells[column][:40]!r}; write a whole number of at most 18 digits")

    if cells["id"].lower().rstrip(":") in ("total", "subtotal", "grand total"):
        raise CsvError("this looks like a row of totals; remove it, or give the buffer another id")
    lower, upper, size = number("lower"), number("upper"), number("size")
    if upper <= lower:
        raise CsvError(f"upper ({upper}) must be greater than lower ({lower})")
    if not 0 <= size <= MAX_SIZE:
        raise CsvError(f"size ({size}) must be between 0 and {MAX_SIZE}")
    # This column has a meaning in MiniMalloc, so to pass over it would give wrong offsets.
    if cells.get("alignment") and number("alignment") != 1:
        raise CsvError("a buffer cannot have its own alignment; round the sizes up and remove the column")
    return Buffer(size, lower, upper - 1)
