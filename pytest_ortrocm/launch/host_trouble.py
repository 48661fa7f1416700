"""Troubles of this machine that break a launch, and that no test is to blame for."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

_NEARLY_FULL = 2**16  # free bytes


def host_trouble(folders: Iterable[Path], error_number: int | None = None) -> str:
    """What is wrong with the machine, given the folders in which a launch writes and the error that it met."""
    if error_number == errno.EMFILE:
        limit = os.sysconf("SC_OPEN_MAX")
        return (
            f"pytest ran out of file descriptors (the limit is {limit}); raise it with `ulimit -n`, or use --rocm-jobs"
        )
    if error_number == errno.ENFILE:
        return "this machine ran out of file descriptors; see fs.file-max"
    for folder in folders:
        try:
            disk = os.statvfs(folder)
        except FileNotFoundError:
            return f"the folder {folder} was deleted while it was in use; keep cleaners away, or use --basetemp"
        except OSError:
            continue
        no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < _NEARLY_FULL
        no_inodes = disk.f_files and not disk.f_favail
        if no_room or no_inodes:
            return f"the disk that holds {folder} is full; make room, or move it with --basetemp or TMPDIR"
    if error_number in (errno.ENOSPC, errno.EDQUOT):
        return f"a disk is full ({os.strerror(error_number)}); make room, or use --basetemp and TMPDIR"
    return ""
