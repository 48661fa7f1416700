"""ZeRO around ORTModule equals unsharded PyTorch."""

import pytest
from harness import toy
from harness.engines import engine_for, join_ranks
from harness.proof import ort_runs
from harness.ranks import assert_adam_state_is_sharded, assert_ranks_agree
from onnxruntime.training.ortmodule import ORTModule
from torch.nn.functional import mse_loss

ROWS = 4
BUCKET = 4096  # the default allocates 2 GB for each rank


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("stage", [1, 2], ids=["stage1", "stage2"])
def test_sharded_equals_unsharded(device, rank, world_size, stage):
    join_ranks()
    data = toy.batches(device, rows=ROWS * world_size)
    model = toy.network(device)
    zero = {"stage": stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}
    engine = engine_for(ORTModule(model), ROWS, zero_optimization=zero)

    with ort_runs(len(data)):
        for inputs, targets in toy.share(data, rank, world_size):
            engine.backward(mse_loss(engine(inputs), targets))
            engine.step()

    assert_ranks_agree(model)
    assert_adam_state_is_sharded(engine.basic_optimizer, model)
    toy.assert_same_weights(model, toy.trained_by_pytorch(device, data))
