"""Every rank of the suites in suites.toml runs these tests. Replace them with your own."""

import os


def test_each_rank_has_a_gpu() -> None:
    devices = os.environ["ORTROCM_DEVICES"].split(",")
    assert len(set(devices)) == int(os.environ["WORLD_SIZE"])
    print(f"rank {os.environ['RANK']} has GPU {devices[int(os.environ['LOCAL_RANK'])]}")
