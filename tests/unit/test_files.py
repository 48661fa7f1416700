"""Reading text as people save it."""

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text

TEXT = "R\xe9sultats \N{EURO SIGN}\xa0\xb1\n1\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
    ],
)
@pytest.mark.parametrize("fallback", [None, "cp1252"])
def test_unicode_is_read_exactly(tmp_path, data, fallback):
    (tmp_path / "a").write_bytes(data)
    assert read_text(tmp_path / "a", fallback) == TEXT


def test_cp1252_is_read_only_where_it_is_allowed(tmp_path):
    (tmp_path / "a").write_bytes(f"ok\n{TEXT}".encode("cp1252"))
    assert read_text(tmp_path / "a", "cp1252") == f"ok\n{TEXT}"
    with pytest.raises(InputError, match="line 2: not UTF-8"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("data", ["1.25".encode("utf-16")[:-1], b"PK\3\4\0\0"])
def test_a_damaged_or_binary_file_is_refused(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="not UTF-8"):
        read_text(tmp_path / "a", "cp1252")
