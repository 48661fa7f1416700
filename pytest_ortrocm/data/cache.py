"""The cache of test data: a folder for each archive, named by its digest."""

import fcntl
import hashlib
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from pytest_ortrocm.data.download import download, is_url, shown
from pytest_ortrocm.data.task import Task
from pytest_ortrocm.data.unpack import unpack
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec.archive import Archive
from pytest_ortrocm.spec.fields import at


def folder(archive: Archive) -> Path:
    """Where the archive's content is, or will be."""
    cache = os.environ.get("ORTROCM_CACHE_DIR")
    if not cache:
        cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pytest-ortrocm")
    return Path(os.path.abspath(os.path.expanduser(cache)), "data", archive.sha256)


def fetch(archive: Archive, base: Path, progress: Callable[[str], None], cancelled: threading.Event) -> Path:
    """The archive's folder, filled first if need be. A plain path is relative to ``base``.

    The folder appears in one step, when it is complete. Any failure, and being cancelled, is an ``InputError``.
    """
    target = folder(archive)
    task = Task(lambda line: progress(f"data.{archive.name}: {line}"), cancelled, archive.max_unpacked_gib)
    with at(f"data.{archive.name} from {shown(archive.url)}"):
        try:
            if not target.is_dir():
                with _locked(target.with_suffix(".lock"), task):
                    if not target.is_dir():
                        _fill(target, archive, base, task)
        except OSError as error:
            raise InputError(f"cannot fill {target}: {error.strerror}; ORTROCM_CACHE_DIR moves the cache") from None
    return target


@contextmanager
def _locked(path: Path, task: Task) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                task.tick("waiting for another fetch of it")
                task.pause(0.1)
        yield


def _fill(target: Path, archive: Archive, base: Path, task: Task) -> None:
    scratch = target.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)  # left by a fetch that was killed
    content = scratch / uuid.uuid4().hex  # a name that no link in the archive can lead back in through
    content.mkdir(parents=True)
    try:
        source = _local_file(archive.url, base)
        if source is None:
            source = scratch / "archive"
            download(archive.url, source, task)
        digest = _sha256(source, task)
        if digest != archive.sha256:
            raise InputError(f"wrong SHA-256: the manifest has {archive.sha256}, but the file has {digest}")
        unpack(source, content, task)
        content.rename(target)
        task.say(f"ready in {target}")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _local_file(url: str, base: Path) -> Path | None:
    if url[:5].lower() == "file:":
        name = url[5:].partition("?")[0]
        path = base / unquote(name.removeprefix("//localhost").removeprefix("//"))
    elif is_url(url):
        return None
    else:
        path = base / os.path.expanduser(url)
    if os.path.isdir(path):
        raise InputError("is a folder, not a zip or tar archive")
    if not os.path.isfile(path):
        raise InputError(f"no such file in {base}" if not os.path.isabs(url) and ":" not in url else "no such file")
    if not os.access(path, os.R_OK):
        raise InputError("no permission to read the file")
    return path


def _sha256(path: Path, task: Task) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            task.tick(f"verified {file.tell() / 2**20:.0f} MiB")
    return digest.hexdigest()
