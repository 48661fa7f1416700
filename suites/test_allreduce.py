"""ORTModule's gradients, averaged over the ranks, equal those of one PyTorch process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from harness import toy
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule


@pytest.fixture
def mpi4py(mpi_comm):
    def total(tensor):
        mine = tensor.cpu()  # not every MPI can read a GPU's memory
        summed = torch.empty_like(mine)
        mpi_comm.Allreduce(mine.numpy(), summed.numpy())
        return summed

    return total


@pytest.fixture
def torch_distributed(process_group):
    def total(tensor):
        dist.all_reduce(tensor)
        return tensor

    return total


@pytest.mark.parametrize("library", ["mpi4py", "torch_distributed"])
def test_mean_gradient_equals_one_process(request, device, rank, world_size, library):
    total = request.getfixturevalue(library)
    data = toy.batches(device, rows=4 * world_size, steps=1)
    model = toy.network(device)
    reference = toy.network(device)

    with ort_runs(1):
        toy.backward(ORTModule(model), toy.share(data, rank, world_size)[0])
    means = {name: total(gradient) / world_size for name, gradient in toy.gradients(model).items()}

    toy.backward(reference, data[0])
    toy.assert_close(means, toy.gradients(reference))
