"""Data-parallel training under float16 autocast, with loss scaling, tracks PyTorch in float32.

On the CPU, ORT silently computes float16 in float32. Loss scaling is tested everywhere, the result's type on GPUs.
"""

import pytest
import torch
from harness import toy
from harness.proof import ort_runs
from harness.ranks import assert_ranks_agree
from onnxruntime.training.ortmodule import ORTModule
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.usefixtures("process_group")

SCALE = 1024.0
HALF_PRECISION = {"rtol": 1e-2, "atol": 5e-3}


def grad_scaler(device):
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, init_scale=SCALE)
    if device.type == "cpu":
        pytest.skip("loss scaling on the CPU needs torch 2.3")
    return torch.cuda.amp.GradScaler(init_scale=SCALE)


class ScaledTraining:
    """One rank's replica, with its optimizer and loss scaler."""

    def __init__(self, device):
        self.device = device
        self.model = toy.network(device)
        self.replica = DistributedDataParallel(ORTModule(self.model))
        self.optimizer = toy.adam(self.model)
        self.scaler = grad_scaler(device)

    def step(self, inputs, targets):
        """Take a step, and return the gradients as they were before unscaling."""
        self.optimizer.zero_grad()
        with ort_runs(1):
            with torch.autocast(self.device.type, torch.float16):
                outputs = self.replica(inputs)
            self.scaler.scale(mse_loss(outputs.float(), targets)).backward()
        assert outputs.dtype == torch.float16 or self.device.type == "cpu", f"autocast gave {outputs.dtype}"
        scaled = {name: gradient.clone() for name, gradient in toy.gradients(self.model).items()}
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return scaled


def test_tracks_float32(device, rank, world_size):
    data = toy.batches(device, rows=4 * world_size)
    training = ScaledTraining(device)

    first, *_ = [training.step(*batch) for batch in toy.share(data, rank, world_size)]

    assert_ranks_agree(training.model)
    untrained = toy.network(device)
    toy.backward(untrained, data[0])
    toy.assert_close({name: first[name] / SCALE for name in first}, toy.gradients(untrained), **HALF_PRECISION)
    toy.assert_close(toy.weights(training.model), toy.weights(toy.trained_by_pytorch(device, data)), **HALF_PRECISION)


def test_overflow_on_one_rank_skips_the_step_on_all(device, rank, world_size):
    data = toy.batches(device, rows=4 * world_size, steps=2)
    (inputs, targets), sound = toy.share(data, rank, world_size)
    training = ScaledTraining(device)

    training.step(inputs, targets + (1e38 if rank == 0 else 0))  # too much for float32 too, once scaled
    training.step(*sound)

    assert_ranks_agree(training.model)
    assert training.scaler.get_scale() == SCALE / 2
    reference = toy.trained_by_pytorch(device, data[1:])
    toy.assert_close(toy.weights(training.model), toy.weights(reference), **HALF_PRECISION)
