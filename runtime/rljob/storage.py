"""Files in a local folder or behind an fsspec URL, treated alike, and the version of what rljob stores in them."""

import asyncio
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import fsspec
from fsspec.asyn import sync

from rljob.errors import UserError
from rljob.redaction import public_url, remember_secrets

# Raise it for any change that an earlier rljob would misread. Further keys and files are no such change.
FORMAT_VERSION = 1

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}  # by a URL's scheme


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each object store's client has errors of its own, for outages and for missing credentials."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)  # Azure's, or Google's
        cause = str(error).partition("\nRequestId:")[0]  # Azure adds its whole reply
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise PermissionError(f"The object store refuses the credentials: {cause}") from error
        kind = FileNotFoundError if status == HTTPStatus.NOT_FOUND else ConnectionError
        raise kind(f"The object store cannot be used: {cause.rstrip('.')}") from error


def filesystem_of(url: str, **options: Any) -> tuple[fsspec.AbstractFileSystem, str]:
    """A URL's filesystem, and its path there. Raises UserError if there is no client for it."""
    scheme = url.partition("://")[0]
    extra = _EXTRAS.get(scheme)
    try:
        return fsspec.url_to_fs(url, **options)
    except ImportError as error:
        cause = f"{scheme}:// needs rljob's {extra} extra" if extra else _sentence(error)
        remedy = "Install it here, or in the job's image"
    except ValueError as error:
        cause = _sentence(error)
        remedy = "Give a folder, or a URL that begins with s3://, gs:// or az://"
        if extra:
            remedy = "Set AZURE_STORAGE_ACCOUNT_NAME, and credentials" if extra == "azure" else "Check the credentials"
    raise UserError(f"Cannot open {public_url(url)}: {cause}. {remedy}.")


def _sentence(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


class Folder:
    """A folder on this machine or in an object store."""

    def __init__(self, location: str) -> None:
        self.is_local = "://" not in location or location.startswith("file://")
        if self.is_local:
            # Not through fsspec's URL parser, which gives `::` and `~` a meaning.
            self.path = os.path.abspath(location.removeprefix("file://"))
            self.url = self.path
            self.fs = fsspec.filesystem("file")
        else:
            self.url = location.rstrip("/")
            remember_secrets({"url": self.url})  # a store's client quotes parts of it in its errors
            # Other processes write here too, so a cached listing would lie.
            self.fs, self.path = filesystem_of(self.url, use_listings_cache=False)

    def __str__(self) -> str:
        """The location without credentials, for people and stored files. `url` opens it, and may hold a password."""
        return self.url if self.is_local else public_url(self.url)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    @_as_os_error()
    def names(self) -> list[str]:
        """What is directly inside. Nothing, if the folder does not exist."""
        try:
            paths = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.path)

    @_as_os_error()
    def sizes(self) -> dict[str, int]:
        """The size of every file below, by its relative path."""
        found = self.fs.find(self.path, detail=True)
        files = {path: info for path, info in found.items() if info["type"] != "directory"}  # a store may list one
        return {path.removeprefix(f"{self.path}/"): info["size"] for path, info in files.items()}

    @_as_os_error()
    def has(self, name: str) -> bool:
        try:  # not `exists`, which takes any error for a no
            self.fs.info(f"{self.path}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @_as_os_error()
    def read(self, name: str) -> bytes:
        return self.fs.cat_file(f"{self.path}/{name}")

    @_as_os_error()
    def write(self, name: str, content: bytes) -> None:
        """Replaces a file atomically: readers see the old one or the whole new one."""
        if not self.is_local:
            try:
                self.fs.pipe_file(f"{self.path}/{name}", content)
            except FileNotFoundError as error:  # gcsfs gives only its request's address
                raise FileNotFoundError(f"There is no bucket or folder for {self}") from error
            return
        target = Path(self.path, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    @_as_os_error()
    def move(self, name: str, target: str, last: str = "") -> None:
        """Moves a folder's files one by one, ending with the file `last`. After a failure it can be called again."""
        for file in sorted((self / name).sizes(), key=lambda file: file == last):
            old = f"{self.path}/{name}/{file}"
            new = f"{self.path}/{target}/{file}"
            if self.is_local:
                os.makedirs(os.path.dirname(new), exist_ok=True)
                shutil.move(old, new)
            else:
                self.fs.cp_file(old, new)
                if "abfs" in self.fs.protocol:
                    sync(self.fs.loop, _azure_copy_ended, self.fs, new)
                self.fs.rm_file(old)
        self.remove(name)

    @_as_os_error()
    def remove(self, name: str) -> None:
        """Removes a file or a whole folder, if it is there."""
        # File by file, because a recursive `rm` reads brackets and stars in the path as a pattern.
        path = f"{self.path}/{name}"
        if self.is_local and os.path.isdir(path):
            shutil.rmtree(path)
            return
        for file in self.fs.find(path):
            self.fs.rm_file(file)


async def _azure_copy_ended(filesystem: Any, path: str) -> None:
    """Azure may answer while it is still copying, and adlfs does not wait. Removing the source would end the copy."""
    container, _, name = path.partition("/")
    async with filesystem.service_client.get_blob_client(container, name) as blob:
        while (copy := (await blob.get_blob_properties()).copy).status == "pending":
            await asyncio.sleep(1)
    if copy.status != "success":
        raise OSError(f"The copy to {path} ended as {copy.status}: {copy.status_description}")


def versioned(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"formatVersion": FORMAT_VERSION}


def check_version(fields: dict[str, Any], where: object) -> None:
    """Raises UserError if a later rljob wrote the fields, and KeyError or TypeError if none did."""
    if (version := fields["formatVersion"]) > FORMAT_VERSION:
        raise UserError(f"{where} has format {version}, and this rljob reads up to {FORMAT_VERSION}. Upgrade rljob.")


def read_lines(folder: Folder, name: str) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, if there is one. A last line that is still being written is left out."""
    try:
        content = folder.read(name)
    except FileNotFoundError:
        return
    for number, line in enumerate(io.BytesIO(content), 1):
        try:
            fields = json.loads(line)
        except ValueError:
            fields = None
        if isinstance(fields, dict):
            yield fields
        elif line.endswith(b"\n") and line.strip():
            raise UserError(f"Line {number} of {folder}/{name} is not a JSON object. Repair or remove it.")
