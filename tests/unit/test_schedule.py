"""Packing and sharding, stepped by hand on a simulated clock."""

import json
import math
import random

import pytest

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.inventory import Inventory
from pytest_ortrocm.schedule.durations import Duration, known_durations, split, update_durations
from pytest_ortrocm.schedule.policy import Limits, Request, Start, choose, decide
from pytest_ortrocm.schedule.supply import choose_pool

GPUS = [Gpu(index, f"g{index}", "gfx90a", "MI210", group="ab"[index // 4]) for index in range(8)]


def request(gpus, seconds=1.0, **more):
    return Request(f"{gpus} for {seconds}", gpus, GPUS, seconds=seconds, **more)


def indices(gpus):
    return [gpu.index for gpu in gpus]


def simulate(requests, limits):
    """Run them all, checking at each moment that nothing is shared. Returns when the last one ends."""
    queue, ends, now = sorted(requests, key=lambda request: request.priority), {}, 0.0
    while queue or ends:
        for start in decide(queue, {start: end - now for start, end in ends.items()}, {}, limits).starts:
            assert len(start.gpus) == start.request.gpus
            queue.remove(start.request)
            ends[start] = now + start.request.seconds
        keys = [key for start in ends for key in start.keys]
        assert len(keys) == len(set(keys))
        assert 0 < len(ends) <= limits.launches
        assert len(ends) == 1 or not any(start.request.alone for start in ends)
        now = min(ends.values())
        ends = {start: end for start, end in ends.items() if end > now}
    return now


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_finishes_and_shares_nothing(seed):
    rng = random.Random(seed)
    requests = [
        request(rng.randint(0, 8), rng.uniform(0.1, 9), keys=tuple(rng.sample("xyz", rng.choice([0, 0, 1, 2]))))
        for _ in range(40)
    ]
    requests.append(request(1, alone=True, keys=tuple(gpu.key for gpu in GPUS)))
    assert simulate(requests, Limits(rng.choice([1, 3, math.inf]), 2)) <= sum(one.seconds for one in requests) + 1e-6


@pytest.mark.parametrize("seed", range(10))
def test_packing_comes_close_to_the_bound(seed):
    rng = random.Random(seed)
    requests = [request(rng.choice([1, 2, 4, 8]), rng.uniform(0.5, 4)) for _ in range(40)]
    assert simulate(requests, Limits()) <= 1.06 * sum(one.gpus * one.seconds for one in requests) / 8


def test_only_what_will_be_done_in_time_fills_a_wide_launchs_gap():
    running = {Start(request(4), tuple(GPUS[:4])): 10.0}
    wide, long, short, cpu = request(8), request(1, 11), request(1, 9), request(0, 99)
    decision = decide([wide, long, short, cpu], running, {}, Limits())
    assert [start.request for start in decision.starts] == [short, cpu]
    assert decision.reservation.request is wide


def test_gpus_that_a_reservation_does_not_need_stay_in_use():
    running = {Start(request(6), tuple(GPUS[:6])): 10.0}
    assert indices(decide([request(6), request(2, 99)], running, {}, Limits()).starts[0].gpus) == [6, 7]


def test_another_runs_reservation_binds_only_those_who_came_later():
    foreign = {gpu.key: 100.0 for gpu in GPUS}
    assert decide([request(1)], {}, foreign, Limits()).starts == []
    assert len(decide([request(1, since=99.0)], {}, foreign, Limits()).starts) == 1


@pytest.mark.parametrize(
    ("free", "wanted", "chosen"),
    [
        ([0, 1, 2, 3, 6, 7], 2, [6, 7]),
        ([3, 4, 5, 6, 7], 2, [4, 5]),
        ([3, 4, 5, 6, 7], 1, [3]),
        ([1, 2, 3, 4, 5, 6, 7], 5, [1, 4, 5, 6, 7]),
    ],
)
def test_a_lease_keeps_to_one_xgmi_group_and_leaves_whole_ones_whole(free, wanted, chosen):
    assert indices(choose([GPUS[index] for index in free], wanted)) == chosen


def test_a_capped_run_takes_the_half_that_is_idle():
    assert indices(choose_pool(Inventory("rocm", tuple(GPUS)), 4, {"g1"})) == [4, 5, 6, 7]


@pytest.mark.parametrize("seed", range(10))
def test_shards_are_balanced_and_do_not_depend_on_the_order(seed):
    rng = random.Random(seed)
    widths = {f"t{number}": rng.choice([0, 1, 4]) for number in range(60)}
    durations = {name: Duration(rng.uniform(0, 9), gpus) for name, gpus in widths.items()}
    parts = split(widths, durations, 4)
    assert parts == split(dict(rng.sample(sorted(widths.items()), 60)), durations, 4)
    loads = [sum(durations[name].weight for name in widths if parts[name] == part) for part in range(4)]
    assert max(loads) <= 1.05 * min(loads)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"version": 2}', '{"version": 1, "items": {"a": {"seconds": NaN}}}'])
def test_a_damaged_durations_file_is_an_empty_one(tmp_path, text):
    (path := tmp_path / "d.json").write_text(text)
    assert known_durations(path) == {}
    update_durations(path, {"a": Duration(1.5, 2)})
    assert json.loads(path.read_text()) == {"version": 1, "items": {"a": {"seconds": 1.5, "gpus": 2}}}
