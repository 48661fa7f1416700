"""CSV with a row for each step, as a program writes it or a spreadsheet saves it again."""

import csv
import io
from collections.abc import Iterator
from itertools import islice

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.gates import notation
from pytest_ortrocm.gates.series import STEP_NAMES, Readings, Step, fold
from pytest_ortrocm.spec.fields import at
from pytest_ortrocm.words import some

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
Row = tuple[int, list[str]]  # a line number and its cells


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold something, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith(("# ", "sep=")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: not CSV: {error}") from None


def _step_column(cells: list[str]) -> int | None:
    folded = [fold(cell) for cell in cells]
    return next((folded.index(name) for name in STEP_NAMES if name in folded), None)


def _table(text: str) -> tuple[str, list[Row]]:
    """The delimiter, and the rows from the header on. Titles may come before a header that has a step column."""
    starts = {delimiter: list(islice(_rows(text, delimiter), MAX_TITLE_ROWS)) for delimiter in DELIMITERS}
    for delimiter, start in starts.items():
        for index, (_, cells) in enumerate(start):
            if len(cells) > 1 and _step_column(cells) is not None:
                return delimiter, list(_rows(text, delimiter))[index:]
    delimiter = max(starts, key=lambda each: len(starts[each][0][1]) if starts[each] else 0)
    return delimiter, list(_rows(text, delimiter))


def _check_header(line: int, header: list[str], row_count: int) -> None:
    if all(notation.is_number(name) for name in header if name):
        raise InputError(f"line {line}: expected a header, such as step,loss")
    if _step_column(header) is None and row_count > 1:
        raise InputError(f"line {line}: no column is named 'step'; the columns are {some(header)!s:.200}")
    seen = set()
    for name in filter(None, map(fold, header)):
        if name in seen:
            raise InputError(f"line {line}: two columns are named {name!r}")
        seen.add(name)


def parse(text: str, source: str) -> Readings:
    """Columns are curves; in a row without a step they are scalars. An empty cell is no point."""
    readings = Readings(source)
    delimiter, table = _table(text)
    if not table:
        return readings
    header_line, header = table[0]
    rows = table[1:]
    _check_header(header_line, header, len(rows))
    step_column = _step_column(header)
    columns = {index: readings.open(name) for index, name in enumerate(header) if name and index != step_column}
    values = (cells[index] for _, cells in rows for index in columns if index < len(cells))
    mark = notation.decimal_mark(values, usual="," if delimiter == ";" else ".")
    for line, cells in rows:
        if cells == header:
            continue
        if len(cells) > len(header):
            hint = "; with decimal commas, separate the cells with semicolons" if delimiter == "," else ""
            raise InputError(f"line {line}: {len(cells)} cells under {len(header)} column names{hint}")
        cells += [""] * (len(header) - len(cells))
        step: Step = None
        if step_column is not None and cells[step_column]:
            with at(f"line {line}"):
                step = notation.read_step(cells[step_column], mark)
        for index, series in columns.items():
            try:
                if cells[index]:
                    series.add(step, notation.read_value(cells[index], mark), f"line {line}")
            except InputError as error:
                series.spoil(f"line {line}: column {series.name!r}: {error}")
                series.has_words |= notation.is_words(cells[index])
    return readings


def dump(readings: Readings) -> str:
    everything = readings.series.values()
    steps = sorted({step for series in everything for step in series.points}, key=lambda step: (step is None, step))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["step", *readings.names])
    for step in steps:
        writer.writerow([step, *(series.points.get(step, [""])[0] for series in everything)])
    return text.getvalue()
