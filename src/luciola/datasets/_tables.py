"""Tables as people save them: any common delimiter, a title above the header, empty rows, local numbers and dates."""

import contextlib
import csv
import datetime
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from dateutil import parser as date_parser

from luciola.datasets._errors import DataError

MAX_TITLE_ROWS = 50
_DELIMITERS = "\t;,|"
_IGNORED_IN_NUMBERS = str.maketrans(
    {"\u2212": "-", "\uff0e": ".", "\uff0d": "-", **dict.fromkeys(" \u00a0\u202f\u2009'\u2019")}
)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}
_YEAR_AND_MONTH = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])")
_OTHER_MARK = {".": ",", ",": "."}


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def split_row(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


class Table:
    """A table whose header is the widest of the first rows that have every name in `required`, in any letter case."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        self._text = read_text(path)
        wanted = {name.lower() for name in required}
        self.names: list[str] = []
        for number, line in enumerate(itertools.islice(io.StringIO(self._text), MAX_TITLE_ROWS + 1), 1):
            for delimiter in _DELIMITERS:
                cells = split_row(line, delimiter)
                while cells and not cells[-1]:
                    cells.pop()
                if len(cells) > max(1, len(self.names)) and wanted <= {cell.lower() for cell in cells}:
                    self.names, self._delimiter, self._header_line = cells, delimiter, number
        if not self.names:
            raise DataError(f"{path} has no header row that names {' and '.join(required)} among its columns. Add one.")

    def column(self, name: str) -> int:
        found = [place for place, known in enumerate(self.names) if known.lower() == name.lower()]
        if len(found) != 1:
            raise DataError(f"{self.path} needs one column named {name}, and has {len(found)}.")
        return found[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its line number."""
        width = len(self.names)
        for line, cells in self._split_rows():
            if any(map(str.strip, cells[width:])):
                raise DataError(
                    f"{self.path}, line {line}: {len(cells)} cells under a header of {width}. "
                    f"Quote the cells that contain {self._delimiter!r}."
                )
            if any(map(str.strip, cells)):
                yield line, cells[:width] + [""] * (width - len(cells))

    def _split_rows(self) -> Iterator[tuple[int, list[str]]]:
        # Strictly, or a quotation mark that is never closed would swallow the rows after it.
        lines, line = io.StringIO(self._text), self._header_line + 1
        for _ in range(self._header_line):
            lines.readline()
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        while (start := lines.tell()) < len(self._text):
            before = reader.line_num
            try:
                cells, length = next(reader), reader.line_num - before
            except csv.Error:
                lines.seek(start)
                cells, length = self._split_loosely(lines.readline().rstrip("\n"), line), 1
            yield line, cells
            line += length

    def _split_loosely(self, text: str, line: int) -> list[str]:
        unpadded = re.sub(rf'" +(?=[{self._delimiter}]|$)', '"', text)
        try:
            return next(csv.reader([unpadded], delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            if self._delimiter in "\t|":  # such files are often written with no quoting at all
                return text.split(self._delimiter)
            raise DataError(
                f"{self.path}, line {line}: {error}. Wrap a cell that has quotation marks in a pair of them, "
                "and double those inside."
            ) from None

    def texts(self, column: int) -> list[tuple[int, str]]:
        cells = [(line, row[column].strip()) for line, row in self.rows()]
        for line, cell in cells:
            if not cell:
                raise DataError(f"{self._place(line, column)}: the value is missing. Fill it in or remove the row.")
        return cells

    def numbers(self, columns: list[int]) -> np.ndarray:
        mark = self._decimal_mark(columns)
        values = []
        for line, row in self.rows():
            cells = [row[column] for column in columns]
            try:
                parsed = np.array(cells, float) if mark == "." else None
            except ValueError:
                parsed = None
            if parsed is None or not np.isfinite(parsed).all():
                parsed = np.array([parse_number(row[at], mark, self._place(line, at)) for at in columns])
            values.append(parsed)
        return np.array(values).reshape(-1, len(columns))

    def times(self, column: int) -> np.ndarray:
        """A column of times in rising order. That order, and even steps, tell day/month from month/day."""
        cells = self.texts(column)
        if all(_YEAR_AND_MONTH.fullmatch(cell) for _, cell in cells):
            cells = [(line, f"{cell}01") for line, cell in cells]

        def read(**order: bool) -> np.ndarray:
            return np.array([_parse_time(cell, self._place(line, column), **order) for line, cell in cells], "M8[s]")

        is_year_first = all(re.match(r"\d{4}(?!\d\d\b)", cell) for _, cell in cells)
        is_dotted = all(re.match(r"\d\d?\.\d\d?\.", cell) for _, cell in cells)
        orders = [False] if is_year_first else [True] if is_dotted else [False, True]
        readings = [read(dayfirst=is_day_first) for is_day_first in orders]
        rising = list(filter(_is_rising, readings))
        if not is_year_first and not any(map(has_even_steps, rising)):
            with contextlib.suppress(DataError):  # the last resort: a year of two digits in front
                if _is_rising(times := read(yearfirst=True)) and (not rising or has_even_steps(times)):
                    return times
        if not rising:
            line, cell = cells[max(int((times[1:] < times[:-1]).argmax()) for times in readings) + 1]
            raise DataError(
                f"{self._place(line, column)}: {cell!r} is earlier than the row before. Sort the rows or, "
                "if the clocks went back there, write the times in UTC."
            )
        if len(rising) == 2 and (rising[0] != rising[1]).any():
            rising = [times for times in rising if has_even_steps(times)]
            if len(rising) != 1:
                line, cell = cells[int((readings[0] != readings[1]).argmax())]
                raise DataError(
                    f"{self._place(line, column)}: {cell!r} could be day/month or month/day. "
                    "Write dates as year-month-day."
                )
        return rising[0]

    def _decimal_mark(self, columns: list[int]) -> str:
        """The first number that can be read only one way decides for the file."""
        doubtful = None
        for line, row in self.rows():
            for column in columns:
                cell = row[column].strip().translate(_IGNORED_IN_NUMBERS)
                marks = re.findall("[.,]", cell)
                if not marks:
                    continue
                if not _GROUPED[marks[-1]].fullmatch(cell):
                    return marks[-1]
                if len(marks) > 1:
                    return _OTHER_MARK[marks[-1]]
                if marks[-1] == "," or self._delimiter == ";":
                    doubtful = doubtful or f"{self._place(line, column)}: {cell!r}"
        if doubtful:
            raise DataError(f"{doubtful} could have a decimal mark or a thousands mark. Save it with commas between "
                            "cells, decimal points, and no thousands marks.")  # fmt: skip
        return "."

    def _place(self, line: int, column: int) -> str:
        return f"{self.path}, line {line}, column {self.names[column]}"


def parse_number(cell: str, mark: str, place: str) -> float:
    whole, _, fraction = cell.strip().translate(_IGNORED_IN_NUMBERS).partition(mark)
    if _GROUPED[_OTHER_MARK[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER_MARK[mark], "")
    try:
        value = math.nan if _OTHER_MARK[mark] in whole else float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        problem = f"{cell!r} is not a finite number with the decimal mark {mark!r}" if cell else "the value is missing"
        raise DataError(f"{place}: {problem}. Put in a number, or remove the row or the column.")
    return value


def _is_rising(times: np.ndarray) -> bool:
    return bool((times[1:] >= times[:-1]).all())


def has_even_steps(times: np.ndarray) -> bool:
    """Whether the steps are equal, or differ only as the lengths of months and years do."""
    steps = np.diff(times).astype(float)
    return not len(steps) or 0 < steps.max() <= steps.min() * 31 / 28


def _parse_time(cell: str, place: str, dayfirst: bool = False, yearfirst: bool = False) -> datetime.datetime:
    try:
        if re.fullmatch(r"\d{5}([.,]\d+)?", cell):  # a spreadsheet's count of days
            minutes = round(float(cell.replace(",", ".")) * 24 * 60)
            return datetime.datetime(1899, 12, 30) + datetime.timedelta(minutes=minutes)
        if re.fullmatch(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", cell):
            return datetime.datetime.fromisoformat(cell)
        text = re.sub("[年月]", "-", cell).replace("日", " ")
        time = date_parser.parse(
            text, default=datetime.datetime.min, dayfirst=dayfirst, yearfirst=yearfirst, ignoretz=True
        )
        if time.year > datetime.MINYEAR:
            return time
    except (ValueError, OverflowError):
        pass
    raise DataError(f"{place}: {cell!r} is not a date. Write it as 2024-01-31 13:00:00.")
