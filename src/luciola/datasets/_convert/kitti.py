"""KITTI's 2D object detection benchmark."""

import re
from pathlib import Path
from typing import Any

from luciola.datasets._convert.images import images_in, read_image
from luciola.datasets._convert.job import Job
from luciola.datasets._errors import DataError
from luciola.datasets._records import encode
from luciola.datasets._tables import parse_number, read_text, split_row

_TYPES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_SPELLINGS = {name.lower(): name for name in _TYPES}
_COLUMNS = 15


def convert(job: Job) -> None:
    if folder := job.find_one("training/image_2"):
        labels = job.find_one("training/label_2")
        if labels is None:
            raise job.lacks("training/label_2")
        pairs = [(path, labels / f"{path.stem}.txt") for path in job.sample(images_in(folder))]
        job.write_shards("Object2D/train.ffr", pairs, _labelled, per_shard=500)
    if folder := job.find_one("testing/image_2"):
        job.write_shards("Object2D/test.ffr", job.sample(images_in(folder)), read_image, per_shard=500)
    if not job.stored:
        raise job.lacks("training/image_2 or testing/image_2")


def _labelled(paths: tuple[Path, Path]) -> bytes:
    return encode((read_image(paths[0]), read_objects(paths[1])))


def read_objects(path: Path) -> list[dict[str, Any]]:
    objects: list[dict[str, Any]] = []
    has_title = False
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = _cells(line)
        if not cells:
            continue
        # A title or a header comes first, and has neither an object's type nor as many numbers as a box.
        if not objects and cells[0].lower() not in _SPELLINGS and sum(bool(re.match(r"-?\d", c)) for c in cells) < 4:
            has_title = True
            continue
        place = f"{path}, line {number}"
        if len(cells) != _COLUMNS or not cells[0]:
            raise DataError(f"{place}: an object has {_COLUMNS} values, but this one has {sum(map(bool, cells))}.")
        values = [parse_number(cell, "," if "," in cell else ".", place) for cell in cells[1:]]
        objects.append(
            {
                "type": _SPELLINGS.get(cells[0].lower(), cells[0]),
                "truncated": values[0],
                "occluded": int(values[1]),
                "alpha": values[2],
                "bbox": values[3:7],
                "dimensions": values[7:10],
                "location": values[10:13],
                "rotation_y": values[13],
            }
        )
    if has_title and not objects:
        raise DataError(f"{path} has no line in KITTI's format. For an image without objects, leave the file empty.")
    return objects


def _cells(line: str) -> list[str]:
    # What follows the type is the delimiter. Any later comma may be a decimal one.
    after_type = re.match(r'\s*"?[\w-]*"? *([;,|\t])', line)
    cells = split_row(line, after_type[1]) if after_type else line.split()
    while cells and not cells[-1]:
        cells.pop()
    return cells
