"""An archive of test data: a manifest's ``[data.NAME]``."""

import re
from dataclasses import dataclass, field, replace

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec import fields
from pytest_ortrocm.spec.variables import Variables


@dataclass(frozen=True)
class Archive:
    """Where an archive comes from, and the digest that it must have."""

    name: str
    url: str = field(repr=False)  # may hold a token
    sha256: str  # in lower case
    max_unpacked_gib: float = 100


def _url(value: object) -> str:
    # Unlike the other checks, this one does not quote the value.
    if not isinstance(value, str) or "\0" in value or not value.strip():
        raise InputError("expected a URL or a path")
    return value.strip()


def _digest(value: object) -> str:
    digest = fields.word(value).lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise fields.expected("64 hexadecimal digits, as sha256sum prints them", value)
    return digest


def _size(value: object) -> float:
    size = fields.number(value)
    if size <= 0:
        raise fields.expected("a number above 0", value)
    return size


def read_archive(name: str, table: object) -> Archive:
    if not isinstance(table, dict):
        raise InputError("expected a table with the keys 'url' and 'sha256'")
    keys = fields.read_table(table, {"url": _url, "sha256": _digest, "max_unpacked_gib": _size})
    for key in ("url", "sha256"):
        if key not in keys:
            raise InputError(f"needs the key {key!r}")
    return Archive(name, **keys)


def addressed(archive: Archive, variables: Variables) -> Archive:
    """The archive with the vars in its address filled in. Raises ``EmptyVar``."""
    return replace(archive, url=variables.text(archive.url, variables.home))
