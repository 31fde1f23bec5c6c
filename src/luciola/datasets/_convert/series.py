"""Forecasting tables, which are checked and then kept as they are."""

from luciola.datasets._convert.job import Job
from luciola.datasets._errors import DataError
from luciola.datasets._series import read_series


def convert(job: Job) -> None:
    tables = sorted(path for path in job.raw.rglob("*.[cC][sS][vV]") if not path.name.startswith("."))
    tables = [path for path in tables if job.data_name in (None, path.stem)]
    if not tables:
        raise job.lacks(f"{job.data_name or 'any'}.csv")
    for path in tables:
        if twins := [other for other in tables if other.stem == path.stem and other != path]:
            raise DataError(f"{path} and {twins[0]} have the same name. Rename one.")
        content, stored = path.read_bytes(), job.folder / f"{path.stem}.csv"
        # People put tables there themselves, so it may be the only copy.
        if not job.force and stored.exists() and stored.read_bytes() != content:
            raise DataError(f"{stored} differs from {path}. Move it away, or replace it with convert's --force.")
        job.write_file(stored.name, content, len(read_series(path)[0]))
