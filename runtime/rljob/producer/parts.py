"""What tools and environments return, as texts and image files. This runs in their processes, and imports little."""

import json
import re
import sys
import uuid
from typing import Any

from rljob.errors import UserError

Parts = list[str | bytes]
"""A message's texts and image files, in order."""

MAX_IMAGES = 16  # in one result
_IMAGE_FILE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


def is_image(value: Any) -> bool:
    """Whether it is a Pillow image, an image file's bytes, or a message's part that holds one."""
    if isinstance(value, dict) and value.get("type") == "image":
        value = value.get("image")
    pillow = sys.modules.get("PIL.Image")  # which whoever made one has imported
    return bool(_IMAGE_FILE.match(value) if isinstance(value, bytes) else pillow and isinstance(value, pillow.Image))


def as_parts(result: Any) -> Parts:
    """A list with images in it is a run of parts. Anything else but text is JSON, in which an image keeps its place."""
    is_run = isinstance(result, list | tuple) and any(map(is_image, result))
    items = map(_text_of, result) if is_run else [result]
    return within_limit([part for item in items for part in _parts_of(item)])


def within_limit(parts: Parts) -> Parts:
    images = sum(isinstance(part, bytes) for part in parts)
    if images > MAX_IMAGES:
        raise UserError(f"it returned {images} images, which is over the limit of {MAX_IMAGES}.")
    return parts


def _text_of(item: Any) -> Any:
    return item["text"] if isinstance(item, dict) and item.get("type") == "text" and "text" in item else item


def _parts_of(value: Any) -> Parts:
    if isinstance(value, str):
        return [value]
    if is_image(value):
        return [_file_of(value)]
    files: list[bytes] = []
    mark = uuid.uuid4().hex

    def written(other: Any) -> str:
        if not is_image(other):
            return str(other)
        files.append(_file_of(other))
        return mark

    first, *texts = json.dumps(value, ensure_ascii=False, default=written).split(f'"{mark}"')
    return [first, *(part for pair in zip(files, texts, strict=True) for part in pair)]


def _file_of(image: Any) -> bytes:
    from rljob.core.images import as_file

    image = image["image"] if isinstance(image, dict) else image
    return image if isinstance(image, bytes) else as_file(image)
