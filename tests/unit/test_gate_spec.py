"""The manifest's tables for gates and data."""

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec.archive import read_archive
from pytest_ortrocm.spec.gate import Gate, read_gate

FILES = {"actual": "a.csv", "baseline": "b.csv"}


def test_key_is_one_column_and_expected_becomes_text():
    gate = read_gate("speed", {"actual": "a.json", "key": "rate", "expected": 240, "direction": "at_least"})
    assert gate == Gate("speed", actual="a.json", columns=("rate",), expected="240", direction="at_least")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("loss", "expected a table"),
        ({"baseline": "b.csv"}, "exactly one of the keys 'actual' and 'metric'"),
        ({**FILES, "expected": 1}, "exactly one of the keys 'baseline' and 'expected'"),
        ({"metric": "loss", "baseline": "b.csv"}, "needs the key 'direction'"),
        ({**FILES, "direction": "atmost"}, "did you mean 'at_most'"),
        ({**FILES, "abstol": 1}, "did you mean 'abs_tol'"),
        ({**FILES, "abs_tol": -1}, "0 or more"),
        ({**FILES, "abs_tol": float("nan")}, "expected a number"),
        ({**FILES, "rel_tol": 5}, "a share below 1"),
        ({**FILES, "last": 0}, "whole number from 1"),
        ({**FILES, "columns": []}, "the list is empty"),
        ({**FILES, "columns": ["a"], "key": "b"}, "keep one"),
    ],
)
def test_bad_gate(table, cause):
    with pytest.raises(InputError, match=cause):
        read_gate("gate", table)


def test_archive_takes_either_case_and_hides_its_url():
    archive = read_archive("corpus", {"url": "https://example.com/a.zip?sig=SECRET", "sha256": "AB" * 32})
    assert archive.sha256 == "ab" * 32
    assert "SECRET" not in repr(archive)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("https://example.com/a.zip?sig=SECRET", "expected a table"),
        ({"url": ["https://example.com/a.zip?sig=SECRET"], "sha256": "a" * 64}, "expected a URL"),
        ({"url": "a.zip"}, "needs the key 'sha256'"),
        ({"url": "a.zip", "sha256": "abc"}, "64 hexadecimal digits"),
        ({"url": "a.zip", "sha256": "a" * 64, "max_unpacked_gib": 0}, "above 0"),
    ],
)
def test_bad_archive(table, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_archive("corpus", table)
    assert "SECRET" not in str(caught.value)
