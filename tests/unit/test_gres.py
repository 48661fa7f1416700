"""Slurm's lists of generic resources, and the user's --gres."""

import pytest

from pytest_ortrocm.backends.slurm.gres import Wanted, gpus_in
from pytest_ortrocm.errors import InputError


@pytest.mark.parametrize(
    ("gres", "every", "mi210"),
    [
        ("gpu:2", 2, 0),
        ("gpu:mi210:4(S:0,1),gpu:mi100:1,mps:9", 5, 4),
        ("(null)", 0, 0),
        ("gpu:2(IDX:0-1)", 2, 0),
        ("gpu:mi210:2(IDX:0,3),nvme(CNT:10)", 2, 2),
        ("gpu:mi210:no_consume:8", 8, 8),
        ("gres/gpu:mi210=3,gpumem:64", 3, 3),
    ],
)
def test_gpus_are_counted_in_every_spelling(gres, every, mi210):
    assert (gpus_in(gres), gpus_in(gres, "mi210")) == (every, mi210)


@pytest.mark.parametrize(
    ("given", "with_two", "with_none"),
    [
        ("", "gpu:2", ""),
        ("gpu", "gpu:2", ""),
        ("none", "gpu:2", ""),
        ("gpu:mi250", "gpu:mi250:2", ""),
        ("gpu:2080ti", "gpu:2080ti:2", ""),
        ("nvme", "gpu:2,nvme", "nvme"),
        ("nvme:fast:10G,gpu:mi250,nic:1", "gpu:mi250:2,nvme:fast:10G,nic:1", "nvme:fast:10G,nic:1"),
    ],
)
def test_the_users_resources_are_merged_with_the_suites_gpus(given, with_two, with_none):
    wanted = Wanted.parse(given)
    assert (wanted.with_gpus(2), wanted.with_gpus(0)) == (with_two, with_none)


@pytest.mark.parametrize(
    ("given", "said"),
    [("gpu:2", "from its suite"), ("nvme,gpu:mi250:4", "from its suite"), ("gpu:a,gpu:b", "one type")],
)
def test_a_number_of_gpus_or_a_second_type_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        Wanted.parse(given)
