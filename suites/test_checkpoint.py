"""Saving and resuming equals never stopping."""

import pytest
import torch
import torch.distributed as dist
from fairscale.optim import OSS
from harness import toy, training_api
from harness.proof import ort_runs
from harness.ranks import assert_ranks_agree
from onnxruntime.training import api, artifacts
from onnxruntime.training.ortmodule import ORTModule
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.usefixtures("process_group")

STOP = toy.STEPS // 2


def train_replica(model, optimizer, data, group=None):
    replica = DistributedDataParallel(model, process_group=group)
    with ort_runs(len(data)):
        toy.train(replica, optimizer, toy.share(data, dist.get_rank(group), dist.get_world_size(group)))


def save(path, model, optimizer):
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    dist.barrier()


def restore(path, model, optimizer):
    saved = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def test_resuming_equals_never_stopping(device, world_size, shared_tmp_path):
    data = toy.batches(device, rows=4 * world_size)
    model = ORTModule(toy.network(device))
    optimizer = toy.adam(model)
    train_replica(model, optimizer, data[:STOP])
    save(shared_tmp_path / "saved.pt", model, optimizer)

    resumed = ORTModule(toy.network(device, seed=1))
    optimizer = toy.adam(resumed)
    restore(shared_tmp_path / "saved.pt", resumed, optimizer)
    train_replica(resumed, optimizer, data[STOP:])

    assert_ranks_agree(resumed)
    toy.assert_same_weights(resumed, toy.trained_by_pytorch(device, data))


@pytest.mark.filterwarnings("ignore::FutureWarning:fairscale")
def test_sharded_state_loads_on_half_the_ranks(device, world_size, shared_tmp_path):
    data = toy.batches(device, rows=4 * world_size)
    model = ORTModule(toy.network(device))
    optimizer = OSS(model.parameters(), torch.optim.Adam, **toy.ADAM)
    train_replica(model, optimizer, data[:STOP])
    optimizer.consolidate_state_dict(recipient_rank=0)
    save(shared_tmp_path / "saved.pt", model, optimizer)

    # Each half of the ranks resumes by itself.
    half, _ = dist.new_subgroups(world_size // 2)
    resumed = ORTModule(toy.network(device, seed=1))
    optimizer = OSS(resumed.parameters(), torch.optim.Adam, group=half, **toy.ADAM)
    restore(shared_tmp_path / "saved.pt", resumed, optimizer)
    train_replica(resumed, optimizer, data[STOP:], half)

    toy.assert_same_weights(resumed, toy.trained_by_pytorch(device, data))


def test_training_api_checkpoint_round_trips(device, rank, shared_tmp_path):
    data = toy.batches("cpu")
    if rank == 0:
        training_api.generate(shared_tmp_path, toy.network("cpu"), artifacts.LossType.MSELoss)
        trainer = training_api.Trainer(shared_tmp_path, device)
        trainer.train(data[:STOP])
        trainer.state.properties["step"] = STOP
        api.CheckpointState.save_checkpoint(trainer.state, shared_tmp_path / "saved", include_optimizer_state=True)
    dist.barrier()

    resumed = training_api.Trainer(shared_tmp_path, device, checkpoint="saved")
    resumed.train(data[resumed.state.properties["step"] :])

    reference = toy.network("cpu")
    toy.train(reference, training_api.adamw(reference), data)
    toy.assert_close(resumed.weights(), toy.weights(reference))
