"""Whatever plain pytest would run, we run once; whatever it would fail, we fail.

For a long run, name the seeds: ``COMPARISON_SEEDS=100-400 pytest tests/acceptance/test_same_verdict.py -k generated``.
"""

import os
import random

import pytest
from comparison import FORMS, Way, compare, corpus
from comparison.generator import generate


def seeds():
    first, _, last = os.environ.get("COMPARISON_SEEDS", "0-2").partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.mark.oldest_pytest
@pytest.mark.parametrize("seed", seeds())
def test_a_generated_project(project, seed):
    """Each form once. Of three seeds in a row, each form is under xdist in one."""
    choose = random.Random(seed).choice
    ways = []
    for position, form in enumerate(FORMS):
        ways.append(Way(form, warm=choose([False, True]), xdist=position == seed % 3, ranks=choose([1, 1, 2])))
    compare(project, generate(seed), ways)


def test_children_that_multiprocessing_starts(project):
    plain = compare(project, corpus.CHILDREN, [Way("marked", warm=True), Way("suite", warm=True)])
    assert (plain.runs.total(), list(plain.outcomes.values()).count("passed")) == (9, 3)


def test_state_that_tests_and_hooks_share(project):
    plain = compare(project, corpus.STATE, [Way("marked"), Way("suite", xdist=True)])
    assert plain.phases["test_steps.py::TestSteps::test_third"] == {"xfailed"}


@pytest.mark.parametrize("name", corpus.ENDINGS)
def test_one_thing_decides_the_exit_status(project, name):
    plain = compare(project, corpus.ENDINGS[name], [Way(form) for form in FORMS])
    assert (plain.status == 0) == (name in ("all-skipped", "teardown-after-xfail"))
