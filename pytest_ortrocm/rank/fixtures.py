"""The fixtures that tests get in a rank. They are loaded first, so any other of the same name wins."""

import hashlib
import itertools
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_ortrocm.rank.plugin import this_rank

_groups = itertools.count()
_retired: list[object] = []
_group_fixture = pytest.StashKey[tuple[Any, Any]]()


@pytest.fixture(scope="session")
def rank() -> int:
    """This process's rank, from 0."""
    return this_rank().number


@pytest.fixture(scope="session")
def world_size() -> int:
    """The number of ranks."""
    return int(this_rank().plan["ranks"])


def _select_device() -> Any:
    import torch

    if not (gpus := this_rank().gpus):
        return torch.device("cpu")
    if blind := this_rank().check_devices(final=True):
        pytest.fail(f"this rank {blind}", pytrace=False)
    chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(chosen)
    return chosen


@pytest.fixture(scope="session")
def device() -> Any:
    """This rank's ``torch.device``, made current: its GPU, or the CPU if it has none or they are emulated."""
    return _select_device()


@pytest.fixture(scope="session")
def process_group() -> Iterator[Any]:
    """torch.distributed's default group: NCCL or RCCL where each rank has a GPU of its own, and otherwise gloo."""
    import torch.distributed as dist

    me = this_rank()
    _select_device()
    if dist.is_initialized():
        yield dist.group.WORLD
        return
    backend = "nccl" if me.gpus and me.plan["gpus"] >= me.plan["ranks"] else "gloo"
    # A file of its own for each group: no port to wait for, and no keys left over from the group before.
    store = dist.FileStore(f"{me.plan['control']}/store-{next(_groups)}", me.plan["ranks"])
    dist.init_process_group(backend, store=store, rank=me.number, world_size=me.plan["ranks"])
    group = dist.group.WORLD
    yield group
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's destructor joins its threads while it holds the GIL, which a thread needs to drop its last tensor. So
    # the object is freed only when the next group has come and gone, and its threads have long been idle.
    _retired[:] = [group] * (backend == "gloo")


def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> None:
    if fixturedef.argname == "process_group" and fixturedef.func.__module__ == __name__:
        request.session.stash[_group_fixture] = fixturedef, request


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
    """Keep the group for the next test only if that test asks for it, and this one has left it intact."""
    try:
        return (yield)
    finally:
        fixturedef, request = item.session.stash.get(_group_fixture, (None, None))
        if fixturedef and fixturedef.cached_result:
            import torch.distributed as dist

            wanted = "process_group" in getattr(nextitem, "fixturenames", ())
            if not (wanted and dist.is_initialized() and dist.group.WORLD is fixturedef.cached_result[0]):
                fixturedef.finish(request)


@pytest.fixture(scope="session")
def mpi_comm() -> Any:
    """mpi4py's ``COMM_WORLD``."""
    plan = this_rank().plan
    if plan["launcher"] != "mpirun" and plan["ranks"] > 1:
        pytest.fail(f"mpi_comm needs the launcher mpirun; under {plan['launcher']} each rank is alone", pytrace=False)
    from mpi4py import MPI

    if blind := this_rank().check_devices(final=False):
        pytest.fail(f"this rank {blind}", pytrace=False)
    return MPI.COMM_WORLD


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new folder for this test, the same in every rank."""
    digest = hashlib.sha256(os.fsencode(request.node.nodeid)).hexdigest()[:12]
    path = Path(this_rank().plan["logs"], f"shared-{digest}")
    path.mkdir(exist_ok=True)
    return path
