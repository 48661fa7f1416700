"""A test that runs in two ranks, each with a GPU of its own. Build your own distributed tests on it.

pytest --rocm-emulate=2    on the CPU, with two pretend GPUs
pytest                     on this machine's GPUs
"""

from typing import Any

import pytest

# These apply to every test in this file.
pytestmark = pytest.mark.rocm(
    gpus=2,
    launcher="torchrun",  # or mpirun or deepspeed
    requires=["torch"],  # without it, skip and say why
    preload=["torch"],  # import it once, and fork the ranks from that process
    timeout=120,
)


def test_all_reduce(process_group: Any, device: Any, rank: int, world_size: int) -> None:
    # Imported here, so that only the ranks need torch, and collecting this file stays quick.
    import torch

    total = torch.tensor([rank + 1.0], device=device)
    torch.distributed.all_reduce(total, group=process_group)
    assert total.item() == sum(range(1, world_size + 1))
