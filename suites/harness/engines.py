"""DeepSpeed engines, configured alike for GPUs and the CPU."""

from importlib import import_module
from unittest import mock

import deepspeed

from harness import toy


def join_ranks():
    """Start DeepSpeed's communication on top of torch.distributed's default group."""
    # On the CPU, DeepSpeed would compile a shared-memory all-reduce that only inference uses, and take 69 MB of
    # /dev/shm for each rank: more than a container has by default.
    with mock.patch.object(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None, create=True):
        deepspeed.init_distributed()


def engine_for(model, rows, accumulation=1, **config):
    """An engine that takes `rows` at a time and steps as `toy.adam` does."""
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=list(model.parameters()),
        config={
            "train_micro_batch_size_per_gpu": rows,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": 0.0,
            "optimizer": {"type": "Adam", "params": {**toy.ADAM, "torch_adam": True, "adam_w_mode": False}},
            "steps_per_print": 1000,
            **config,
        },
    )
    return engine
