"""DistributedDataParallel around ORTModule equals one PyTorch process on the whole batch."""

import pytest
from harness import toy
from harness.proof import ort_runs
from harness.ranks import assert_ranks_agree
from onnxruntime.training.ortmodule import ORTModule
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.usefixtures("process_group")


def test_training_equals_one_process(device, rank, world_size):
    data = toy.batches(device, rows=4 * world_size)
    model = toy.network(device, seed=rank)  # DDP has to hand out rank 0's weights
    replica = DistributedDataParallel(ORTModule(model))

    with ort_runs(len(data)):
        toy.train(replica, toy.adam(replica), toy.share(data, rank, world_size))

    assert_ranks_agree(model)
    toy.assert_same_weights(model, toy.trained_by_pytorch(device, data))


def test_accumulated_gradients_are_reduced_once(device, rank, world_size):
    data = toy.batches(device, rows=4 * world_size, steps=2)
    first, second = toy.share(data, rank, world_size)
    model, alone, whole = (toy.network(device) for _ in range(3))
    toy.backward(alone, first)
    for batch in data:
        toy.backward(whole, batch)
    replica = DistributedDataParallel(ORTModule(model))

    with ort_runs(2):
        with replica.no_sync():
            toy.backward(replica, first)
        unreduced = {name: gradient.clone() for name, gradient in toy.gradients(model).items()}
        toy.backward(replica, second)

    toy.assert_close(unreduced, toy.gradients(alone))
    toy.assert_close(toy.gradients(model), toy.gradients(whole))
