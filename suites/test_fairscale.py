"""Fairscale's sharded optimizer around ORTModule equals unsharded PyTorch."""

import pytest
import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from harness import toy
from harness.proof import ort_runs
from harness.ranks import assert_adam_state_is_sharded, assert_ranks_agree
from onnxruntime.training.ortmodule import ORTModule


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("bucket", [0, 1024], ids=["unbucketed", "bucketed"])
def test_sharded_equals_unsharded(device, rank, world_size, bucket):
    data = toy.batches(device, rows=4 * world_size)
    model = toy.network(device)
    optimizer = OSS(model.parameters(), torch.optim.Adam, **toy.ADAM)
    replica = ShardedDataParallel(ORTModule(model), optimizer, reduce_buffer_size=bucket)

    with ort_runs(len(data)):
        for batch in toy.share(data, rank, world_size):
            replica.zero_grad()  # the optimizer's would detach the gradients from their buckets
            toy.backward(replica, batch)
            optimizer.step()

    assert_ranks_agree(model)
    assert_adam_state_is_sharded(optimizer.optim, model)
    toy.assert_same_weights(model, toy.trained_by_pytorch(device, data))
