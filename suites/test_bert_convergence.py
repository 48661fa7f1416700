"""BERT's loss curve under ORTModule follows PyTorch's. The manifest's gate compares it with a recorded one."""

import os

from harness import toy
from harness.bert import Pretraining, without_deprecations
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule

from pytest_ortrocm import record_metric

STEPS = 40
ROWS = 8


@without_deprecations
def test_curve_follows_pytorch(device):
    learning_rate = float(os.environ["BERT_LEARNING_RATE"])

    with ort_runs(STEPS):
        losses = Pretraining(device, ORTModule, learning_rate).train(STEPS, ROWS)
    for step, loss in enumerate(losses):
        record_metric("loss", loss, step)

    toy.assert_close(losses, Pretraining(device, None, learning_rate).train(STEPS, ROWS), rtol=1e-3)
    assert max(losses[-5:]) < losses[0], "the loss did not fall"
