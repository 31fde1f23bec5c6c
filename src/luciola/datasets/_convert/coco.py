"""COCO 2017, or any set of images with annotations in its format."""

import functools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from luciola.datasets._convert.images import images_in, read_image
from luciola.datasets._convert.job import Job
from luciola.datasets._errors import DataError
from luciola.datasets._records import note_in
from luciola.datasets._tables import read_text

KINDS = {
    "CocoDetection": "instances",
    "CocoCaption": "captions",
    "CocoKeypoint": "person_keypoints",
    "CocoPanoptic": "panoptic",
}
# In this order, since keypoint annotations have boxes too.
_TELLING_KEYS = {
    "panoptic": "segments_info",
    "captions": "caption",
    "person_keypoints": "keypoints",
    "instances": "bbox",
}


def read_annotations(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    for key, fields in ("images", {"id", "file_name"}), ("annotations", {"image_id"}):
        items = content.get(key) if isinstance(content, dict) else None
        if not isinstance(items, list) or not all(isinstance(item, dict) and fields <= item.keys() for item in items):
            raise DataError(
                f"{path} is not in COCO's format: it needs a list {key!r} with {', '.join(sorted(fields))}."
            )
    return content


def convert(job: Job) -> None:
    """Convert every kind of annotations that is there, since they share the images."""
    files = _annotation_files(job)
    if not any(KINDS[job.name] in kinds for kinds in files.values()):
        raise job.lacks(f"annotations/{KINDS[job.name]}_train2017.json, or another JSON file of that kind")
    pictures = _Pictures(job.raw)
    for split, kinds in files.items():
        contents = {kind: read_annotations(path) for kind, path in kinds.items()}
        for kind, content in contents.items():
            _check_references(kinds[kind], kind, content)
        names = {image["id"]: image["file_name"] for content in contents.values() for image in content["images"]}
        ids = list(job.sample(sorted(names)))
        kept = set(ids)
        target = job.folder / f"{split}2017.ffr"
        if not job.force and not kept >= set(note_in(target, "ids") or ()):
            raise DataError(f"{target} holds other images, which would be lost. Choose another --data-dir, or --force.")
        for content in contents.values():
            content["images"] = [image for image in content["images"] if image["id"] in kept]
            content["annotations"] = [item for item in content["annotations"] if item["image_id"] in kept]

        job.write_shards(target.name, [pictures.find(names[n], f"{split}2017") for n in ids], read_image, {"ids": ids})
        if "panoptic" in contents:
            masks = dict(sorted((item["image_id"], item["file_name"]) for item in contents["panoptic"]["annotations"]))
            paths = [pictures.find(name, kinds["panoptic"].stem) for name in masks.values()]
            job.write_shards(f"panoptic_{target.name}", paths, read_image, {"ids": list(masks)})
        for kind, content in contents.items():
            name = f"annotations/{kind}_{split}2017.json"
            job.write_file(name, json.dumps(content).encode(), len(content["annotations"]))


def _annotation_files(job: Job) -> dict[str, dict[str, Path]]:
    """Files by split and kind. Those with other names than COCO's are told by their content."""
    files: dict[str, dict[str, Path]] = defaultdict(dict)
    for split in "train", "val":
        for kind in KINDS.values():
            if path := job.find_one(f"{kind}_{split}2017.json"):
                files[split][kind] = path
    for path in [] if files else job.find("*.json"):
        first: dict[str, Any] = next(iter(read_annotations(path)["annotations"]), {})
        if found := next((kind for kind, key in _TELLING_KEYS.items() if key in first), None):
            split = "train" if "train" in path.stem.lower() else "val"
            if (other := files[split].setdefault(found, path)) != path:
                raise DataError(f"Both {other} and {path} hold {found}. Name the right one {found}_{split}2017.json.")
    return files


def _check_references(path: Path, kind: str, content: dict[str, Any]) -> None:
    ids = {image["id"] for image in content["images"]}
    if len(ids) != len(content["images"]):
        raise DataError(f"{path} gives two images the same id. Make the ids unique.")
    if wrong := [image for image in ids if not isinstance(image, int | float)]:
        raise DataError(f"{path} has the image id {wrong[0]!r}. Write ids as numbers.")
    needed: tuple[str, ...] = (_TELLING_KEYS[kind], "file_name" if kind == "panoptic" else "id")
    if kind in ("instances", "person_keypoints"):
        needed += ("category_id",)
    categories = {item.get("id") for item in content.get("categories") or () if isinstance(item, dict)}
    for number, item in enumerate(content["annotations"]):
        if item["image_id"] not in ids:
            raise DataError(f"{path}: annotation {number} is of image {item['image_id']!r}, which is not listed.")
        if lacking := [key for key in needed if item.get(key) in (None, "")]:
            raise DataError(f"{path}: annotation {number} has no {lacking[0]}. Fill it in or remove the annotation.")
        if "category_id" in needed and categories and item["category_id"] not in categories:
            raise DataError(f"{path}: annotation {number} is of category {item['category_id']!r}, which is not listed.")
        for key in "bbox", "keypoints":
            values = item.get(key) or []
            if not isinstance(values, list) or not all(isinstance(v, int | float) and math.isfinite(v) for v in values):
                raise DataError(f"{path}: annotation {number} has a {key} value that is not a number. Put one in.")
        if kind == "instances" and len(item["bbox"]) != 4:
            raise DataError(f"{path}: annotation {number} has the bbox {item['bbox']}. Give x, y, width and height.")
    if kind == "panoptic" and (bare := ids - {item["image_id"] for item in content["annotations"]}):
        raise DataError(f"{path} has no segments for image {min(bare)}. Add them or remove the image.")


class _Pictures:
    def __init__(self, raw: Path) -> None:
        self._raw = raw

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in images_in(self._raw):
            paths[path.name].append(path)
        return paths

    def find(self, name: str, usual_folder: str) -> Path:
        name = name.replace("\\", "/")
        for parent in self._raw, self._raw / "images", self._raw / "annotations":
            if (path := parent / usual_folder / name).exists():
                return path
        found = [path for path in self._by_name.get(Path(name).name, []) if str(path).endswith(f"/{name}")]
        found = [path for path in found if path.parent.name == usual_folder] or found
        if len(found) != 1:
            raise DataError(
                f"{self._raw} holds {len(found)} images named {name}. Put the right one in {usual_folder}/."
            )
        return found[0]
