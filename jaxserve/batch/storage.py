"""Files on a disk or in an object store. A written file is whole or absent, and that is all that jobs rely on."""

import asyncio
import contextlib
import errno
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaxserve.batch.errors import JobStopped
from jaxserve.protocol import ConfigError, JaxserveError

T = TypeVar("T")
_MISTAKES = (errno.ENOTDIR, errno.EEXIST, errno.EROFS, errno.ENAMETOOLONG, errno.EISDIR, errno.EINVAL)


class StorageOut(JobStopped):
    """It may pass."""


class StorageFull(JobStopped):
    """Waiting is unlikely to help."""


@dataclass(frozen=True)
class Place:
    """Its methods block. They raise `ConfigError` for a wrong path or a missing right, and else `JobStopped`."""

    fs: Any
    path: str

    @classmethod
    def at(cls, url: str | os.PathLike[str]) -> "Place":
        if not isinstance(url, str | os.PathLike) or not (url := os.fspath(url)) or "\0" in url:
            raise ConfigError(f"expected a path or a URL, got {url!r}")
        if "://" not in url:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(url)))
        try:
            return cls(*fsspec.url_to_fs(url))
        except (ImportError, ValueError, OSError) as error:  # for a missing package, fsspec names it
            raise ConfigError(f"cannot open {url.partition('://')[0]}:// URLs: {error}") from None

    def __str__(self) -> str:
        return self.path if self.local else self.fs.unstrip_protocol(self.path).partition("?")[0]  # not a signature

    def __truediv__(self, name: str) -> "Place":
        return Place(self.fs, f"{self.path}/{name}")

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def size(self) -> int | None:
        """None if there is no such file."""
        with self.trying("read"), contextlib.suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            info = self.fs.info(self.path)
            if info["type"] != "file":
                raise ConfigError(f"{self} is a folder or a device; name a file")
            return info["size"]
        return None

    def names(self) -> list[str]:
        """Of what is in this folder, sorted."""
        with self.trying("list"), contextlib.suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            paths = os.listdir(self.path) if self.local else self.fs.ls(self.path, detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self.path)
        return []

    def read(self) -> bytes | None:
        with self.trying("read"), contextlib.suppress(FileNotFoundError):
            return self.fs.cat_file(self.path)
        return None

    def write(self, data: bytes, scratch: "Place") -> None:
        if self.local:
            with self.creating(scratch) as file:
                file.write(data)
            return
        with self.trying("write"):
            self._make_parent()
            self.fs.pipe_file(self.path, data)

    @contextlib.contextmanager
    def creating(self, scratch: "Place") -> Iterator[IO[bytes]]:
        """The file appears if the block ends well. `scratch` is a folder on the same disk, for the unfinished file."""
        with self.trying("write"):
            self._make_parent()
            yield from self._renaming(scratch) if self.local else self._uploading()

    def remove(self) -> None:
        with self.trying("delete"), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_folder(self) -> None:
        """One that holds only files."""
        for name in self.names():
            (self / name).remove()
        if self.local:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    @contextlib.contextmanager
    def trying(self, verb: str) -> Iterator[None]:
        try:
            yield
        except JaxserveError:
            raise
        except Exception as error:  # each store's library has errors of its own
            number = getattr(error, "errno", None)
            message = f"cannot {verb} {self}: {getattr(error, 'strerror', None) or error or type(error).__name__}"
            if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StorageFull(f"{message}; make room") from None
            mistake = isinstance(error, PermissionError | FileNotFoundError | NotImplementedError)
            raise (ConfigError if mistake or number in _MISTAKES else StorageOut)(message) from error

    def _make_parent(self) -> None:
        if self.local or not self.fs.async_impl:  # an object store has no folders, and this would make a bucket
            self.fs.makedirs(self.path.rpartition("/")[0] or "/", exist_ok=True)

    def _renaming(self, scratch: "Place") -> Iterator[IO[bytes]]:
        os.makedirs(scratch.path, exist_ok=True)
        unfinished = f"{scratch.path}/{uuid.uuid4().hex}"
        try:
            with open(unfinished, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(unfinished)
        folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems cannot
                os.fsync(folder)
        finally:
            os.close(folder)

    def _uploading(self) -> Iterator[IO[bytes]]:
        """Closing an ordinary fsspec file would publish it, however little had been written."""
        file = self.fs.open(self.path, "wb", autocommit=False)
        try:
            yield file
            file.close()
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
                file.closed = True
            raise


async def aside(function: Callable[..., T], *args: Any) -> T:
    """Runs it in a thread. If cancelled, this still waits for it, so that nothing is written behind a job's back."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args))
    try:
        return await asyncio.shield(work)
    finally:
        if not work.done():
            await asyncio.gather(work, return_exceptions=True)


async def stepped(steps: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """A blocking generator's items. It can be cancelled between them."""
    end: Any = object()
    try:
        while (item := await aside(next, steps, end)) is not end:
            yield item
    finally:
        await aside(steps.close)
