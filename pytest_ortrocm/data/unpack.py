"""Unpacking a zip or tar archive so that nothing in it reaches outside its folder."""

import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from pytest_ortrocm.data.task import Task
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec.fields import at

MAX_ENTRIES = 2_000_000
ESCAPES = "it leads outside the archive's folder"


@dataclass
class Entry:
    """One member of a zip or tar archive."""

    name: str
    kind: Literal["folder", "file", "symlink", "hardlink", "special"]
    mode: int = 0
    size: int = 0
    link: str = ""
    content: IO[bytes] | None = None


def _zip_entries(path: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            name = info.filename.replace("\\", "/")
            mode = info.external_attr >> 16
            if info.flag_bits & 1:
                raise InputError("the archive is protected by a password")
            with archive.open(info) as content:
                if name.endswith("/"):
                    yield Entry(name, "folder")
                elif stat.S_ISLNK(mode):
                    yield Entry(name, "symlink", link=os.fsdecode(content.read(4096)))
                else:
                    yield Entry(name, "file", mode, info.file_size, content=content)


def _tar_entries(path: Path) -> Iterator[Entry]:
    if not tarfile.is_tarfile(path):
        raise InputError("not a zip or tar archive (a tar may be compressed with gzip, bzip2 or xz)")
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isfile():
                yield Entry(info.name, "file", info.mode, info.size, content=archive.extractfile(info))
            elif info.issym() or info.islnk():
                yield Entry(info.name, "symlink" if info.issym() else "hardlink", link=info.linkname)
            else:
                yield Entry(info.name, "folder" if info.isdir() else "special")


def _inside(root: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(ESCAPES)
    return root / path


def _create(entry: Entry, root: Path, task: Task, progress: str) -> None:
    path = _inside(root, entry.name)
    if entry.kind == "special":
        raise InputError("devices and pipes are not unpacked")
    if entry.kind == "folder":
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if entry.kind == "hardlink":
        os.link(_inside(root, entry.link), path)
    elif entry.content:
        mode = 0o777 if entry.mode & stat.S_IXUSR else 0o666
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            while block := entry.content.read(2**20):  # both libraries stop at the entry's declared size
                file.write(block)
                task.tick(progress)


def _link(symlinks: list[Entry], root: Path) -> None:
    """Links come last, so that no file is written through one, and are checked together, as they can be chained."""
    for entry in symlinks:
        path = _inside(root, entry.name)
        if os.path.realpath(path.parent) != str(path.parent):
            raise InputError(f"entry {entry.name!r}: it lies behind another link")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(entry.link)
    for entry in symlinks:
        if not Path(os.path.realpath(root / entry.name)).is_relative_to(root):
            raise InputError(f"entry {entry.name!r}: {ESCAPES}")


def unpack(path: Path, root: Path, task: Task) -> None:
    """Fill the empty folder ``root``. After an error it is the caller's to remove."""
    with path.open("rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    root = root.resolve()
    symlinks: dict[Path, Entry] = {}
    count = size = 0
    try:
        for count, entry in enumerate(_zip_entries(path) if is_zip else _tar_entries(path), 1):
            if count > MAX_ENTRIES:
                raise InputError(f"more entries than the limit of {MAX_ENTRIES}")
            progress = f"unpacked {size / 2**20:.0f} MiB"
            task.tick(progress)
            size += entry.size
            task.check_size(size)
            with at(f"entry {entry.name!r}"):
                if entry.kind == "hardlink" and _inside(root, entry.link) in symlinks:
                    entry = Entry(entry.name, "symlink", link=symlinks[root / entry.link].link)
                if entry.kind == "symlink":
                    symlinks[_inside(root, entry.name)] = entry
                else:
                    _create(entry, root, task, progress)
        _link(list(symlinks.values()), root)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise InputError(f"the archive is damaged: {error}") from None
    except (OSError, NotImplementedError, RecursionError) as error:
        raise InputError(f"cannot be unpacked: {error}") from None
    if not count:
        raise InputError("the archive is empty")
