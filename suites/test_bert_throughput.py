"""BERT's training speed under ORTModule, beside PyTorch's. The manifest's gate compares it with a recorded one."""

import statistics
import time

from harness import toy
from harness.bert import Pretraining, without_deprecations
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule

from pytest_ortrocm import record_metric

WARM_UP = 5
STEPS = 50
ROWS = 16


def measure(training):
    """Return the losses during warm-up, and the samples per second of the median step after it."""
    losses = training.train(WARM_UP, ROWS)
    seconds = []
    for batch in training.batches(STEPS, ROWS):
        start = time.perf_counter()
        training.step(batch)
        seconds.append(time.perf_counter() - start)
    return losses, ROWS / statistics.median(seconds)


@without_deprecations
def test_throughput(device):
    expected_losses, pytorch_speed = measure(Pretraining(device))
    with ort_runs(WARM_UP + STEPS):
        losses, speed = measure(Pretraining(device, ORTModule))

    record_metric("samples_per_second", speed)
    record_metric("ratio_to_pytorch", speed / pytorch_speed)
    toy.assert_close(losses, expected_losses, rtol=1e-3)
