"""A DeepSpeed pipeline of ORTModules equals the unsplit model in PyTorch."""

import pytest
from harness import toy
from harness.engines import engine_for, join_ranks
from harness.proof import ort_runs
from onnxruntime.training.ortmodule.experimental.pipe import ORTPipelineModule
from torch.nn.functional import mse_loss

ROWS = 4
MICRO_BATCHES = 2


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(("stages", "replicas"), [(4, 1), (2, 2)], ids=["4_stages", "2_stages_2_replicas"])
def test_pipeline_equals_unsplit_model(device, stages, replicas):
    join_ranks()
    data = toy.batches(device, rows=ROWS * MICRO_BATCHES * replicas)
    reference = toy.network(device)
    expected_losses = toy.train(reference, toy.adam(reference), data)
    model = toy.network(device)
    pipeline = ORTPipelineModule(list(model), num_stages=stages, loss_fn=mse_loss, partition_method="uniform")
    engine = engine_for(pipeline, ROWS, accumulation=MICRO_BATCHES)
    layers = len(model) // stages
    mine = slice(engine.stage_id * layers, (engine.stage_id + 1) * layers)

    losses = []
    with ort_runs(len(data) * MICRO_BATCHES * layers):
        for batch in toy.share(data, engine.grid.get_data_parallel_rank(), replicas):
            micro_batches = zip(*(tensor.split(ROWS) for tensor in batch), strict=True)
            losses.append(engine.train_batch(micro_batches).item())

    assert engine.grid.get_data_parallel_world_size() == replicas
    toy.assert_close(losses, expected_losses.tolist())
    toy.assert_same_weights(model[mine], reference[mine])
