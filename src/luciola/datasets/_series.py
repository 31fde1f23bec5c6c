"""A time series in a CSV file: a `date` column, and one column per variable."""

import warnings
from pathlib import Path

import numpy as np

from luciola.datasets._errors import DataError
from luciola.datasets._tables import Table, has_even_steps


def read_series(
    path: Path, target: str | None = None, is_alone: bool = False, is_optional: bool = False
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Times, values and the values' names. The column `target` comes last, or alone."""
    table = Table(path, ["date"])
    date = table.column("date")
    # In front, a column without a name is a margin, or the index that pandas writes.
    columns = [place for place, name in enumerate(table.names) if name and place != date]
    if nameless := [place for place, name in enumerate(table.names) if not name and any(table.names[:place])]:
        for line, row in table.rows():
            if filled := [place for place in nameless if row[place].strip()]:
                raise DataError(f"{path}, line {line}: column {filled[0] + 1} has no name. Name it or remove it.")
    if not columns:
        raise DataError(f"{path} has no column of values beside its dates.")
    if target is not None and (not is_optional or target.lower() in map(str.lower, table.names)):
        last = table.column(target)
        columns = [place for place in columns if place != last and not is_alone] + [last]
    values, times = table.numbers(columns), table.times(date)
    if not len(times):
        raise DataError(f"{path} has no rows under its header.")
    if not has_even_steps(times):
        steps = np.diff(times).astype(float)
        odd = times[np.abs(steps - np.median(steps)).argmax()]
        warnings.warn(f"{path}: rows are missing or repeated after {odd}. Windows run across the gap.", stacklevel=3)
    return times, values, [table.names[column] for column in columns]
