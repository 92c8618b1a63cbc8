"""Finds a row's images. The driver keeps only where each one is, and so never holds a dataset's pixels in memory."""

import base64
import functools
import hashlib
import os
import posixpath
import re
import tempfile
import weakref
from typing import IO, Any

from PIL import Image

from rljob.core.images import as_file
from rljob.data import Row
from rljob.errors import UserError

_DATA_URI = "data:image/"
_IMAGE_KEYS = ("bytes", "path", "url")
_IMAGE_PATH = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)

Kept = tuple[int, int] | str  # an image's offset and size in a `Spool`, or its path or URL


class Spool:
    """A file with no name, for the images that came inside rows."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, image: bytes | str) -> Kept:
        if isinstance(image, str):
            return image
        offset = self._file.tell()
        self._file.write(image)
        self._file.flush()
        return offset, len(image)

    def take(self, kept: Kept) -> bytes | str:
        if isinstance(kept, str):
            return kept
        offset, size = kept
        return os.pread(self._file.fileno(), size, offset)


def as_image(value: Any, folder: str) -> bytes | str:
    """A file's bytes, or its absolute path or URL. `folder` is where relative paths start."""
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, _IMAGE_KEYS)), value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Image.Image):
        return as_file(value)
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"an image is a path, a URL, a data URI or bytes, but one is {value!r:.60}.")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(";base64,")[2])
        except ValueError as error:
            raise UserError(f"an image's data URI is not in base64: {error}. Encode it again.") from None
    return value if "://" in value else posixpath.join(folder, value)


def images_column(row: Row) -> str | None:
    """The column that holds images, if it has one of the usual names. `image` may also name a container's."""
    for name in ("image", "images"):
        value = row.get(name)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, dict):
            value = next(filter(None, map(value.get, _IMAGE_KEYS)), None)
        is_named = isinstance(value, str) and (value.startswith(_DATA_URI) or _IMAGE_PATH.search(value))
        if is_named or isinstance(value, bytes | Image.Image):
            return name
    return None


def without_pixels(value: Any) -> Any:
    """A copy in which each image's content is its digest, so that rewards, logs and the fingerprint carry no more."""
    if isinstance(value, dict):
        return {key: without_pixels(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_pixels(each) for each in value]
    if isinstance(value, Image.Image):
        value = value.tobytes()
    elif isinstance(value, str) and value.startswith(_DATA_URI):
        value = value.encode(errors="replace")
    return f"sha256:{hashlib.sha256(value).hexdigest()[:16]}" if isinstance(value, bytes | bytearray) else value
