"""BERT under ORTModule still fits the batch size that the manifest records for this GPU model."""

import math
import os

from harness.bert import Pretraining, without_deprecations
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule

STEPS = 10


@without_deprecations
def test_recorded_batch_size_fits(device):
    # There is no PyTorch run beside this one: the batch may be one that only ORT has room for.
    with ort_runs(STEPS):
        losses = Pretraining(device, ORTModule).train(STEPS, rows=int(os.environ["BERT_BATCH_SIZE"]))

    assert all(map(math.isfinite, losses))
    assert losses[-1] < losses[0], "the loss did not fall"
