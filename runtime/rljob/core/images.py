"""Reads and decodes image files, alike in the preflight, the engines and the trainer."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import fsspec
from PIL import ExifTags, Image, ImageOps

from rljob.errors import UserError
from rljob.redaction import redact

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others start programs
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations

Size = tuple[int, int]  # width, height


def read_image(image: bytes | str) -> bytes:
    """The bytes of a file, from its path or URL."""
    with _explained(image), _opened(image) as file:
        return file.read()


def image_size(image: bytes | str) -> Size:
    """The size when upright. Only the header is decoded."""
    with _explained(image), _opened(image) as file:
        lazy = _header(file)
        exif = lazy.getexif() if "exif" in lazy.info else {}  # looking further would decode a PNG
        return (lazy.height, lazy.width) if exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS else lazy.size


def decoded(image: bytes) -> Image.Image:
    """The image upright and in RGB, with white behind what is transparent."""
    with _explained(image):
        upright = ImageOps.exif_transpose(_header(io.BytesIO(image)))
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


def as_file(image: Image.Image) -> bytes:
    """The image as a PNG."""
    file = io.BytesIO()
    (image if image.mode in ("RGB", "RGBA", "L", "P") else image.convert("RGB")).save(file, "PNG")
    return file.getvalue()


@contextmanager
def _opened(image: bytes | str) -> Iterator[IO[bytes]]:
    if isinstance(image, bytes):
        file: IO[bytes] = io.BytesIO(image)
    elif "://" in image:
        filesystem, path = fsspec.url_to_fs(image)
        # As one stream, since a web server need not serve ranges.
        with filesystem.open(path, "rb", block_size=0 if image.startswith("http") else None) as remote:
            file = io.BytesIO(io.BufferedReader(remote).read(MAX_BYTES + 1))
    else:
        file = open(image, "rb")  # noqa: SIM115
    with file:
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        file.seek(0)
        yield file


def _header(file: IO[bytes]) -> Image.Image:
    lazy = Image.open(file, formats=_FORMATS)
    if lazy.width * lazy.height > MAX_PIXELS:
        raise ValueError(f"it has {lazy.width} by {lazy.height} pixels, over the limit of {MAX_PIXELS:,}")
    return lazy


@contextmanager
def _explained(image: bytes | str) -> Iterator[None]:
    """Turns any error into a UserError, without a URL's password or its query, which may be a signature."""
    name = f"the image {redact(image.partition('?')[0])[:300]}" if isinstance(image, str) else "an image"
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Relative paths start at the data file's folder.") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not a {', '.join(_FORMATS)} file. Convert it or remove the row.") from None
    except Exception as error:  # each store's client and each format's decoder has errors of its own
        cause = re.sub(r"\?\S+", "", redact(" ".join(str(error).split())))[:300].rstrip(".") or type(error).__name__
        raise UserError(f"{name} cannot be used: {cause}. Replace it or remove the row.") from None
