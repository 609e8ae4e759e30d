"""Atomic file writes."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from migx.errors import DTypeError, format_value

FilePath = str | os.PathLike[str]


def as_path(path: FilePath, label: str) -> str:
    """Convert `path` to a string, rejecting file descriptors and other types. `label` prefixes errors."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"{label}: expected a path, got {format_value(path)}")
    return os.fspath(path)


@contextlib.contextmanager
def open_atomic(path: str) -> Iterator[BinaryIO]:
    """Open `path` like `open(path, "wb")`, with the same errors. A regular file changes only if the block succeeds."""
    try:
        with open(os.open(path, os.O_WRONLY), "wb") as existing:  # without O_TRUNC
            status = os.fstat(existing.fileno())
            if not stat.S_ISREG(status.st_mode):  # a device or a pipe
                yield existing
                return
    except FileNotFoundError:
        if not os.path.basename(path) or not os.path.isdir(os.path.dirname(path) or os.curdir):
            raise
        status = None
    with _create_replacement(path, status) as file:
        yield file


@contextlib.contextmanager
def _create_replacement(path: str, status: os.stat_result | None) -> Iterator[BinaryIO]:
    """Yield a temporary file with the owner and permissions in `status`, and rename it to `path` after the block."""
    real_path = os.path.realpath(path)
    temporary_path = os.path.join(os.path.dirname(real_path), f".migx-{os.urandom(6).hex()}")
    try:
        with open(temporary_path, "xb") as file:
            if status is not None:
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with contextlib.suppress(OSError):  # only root may change the owner
                        os.chown(temporary_path, *owner)
                os.chmod(temporary_path, status.st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, real_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path)
