"""ONNX Runtime's training API, which trains from generated files and has no PyTorch to fall back to."""

import contextlib
import io
import itertools
import os
import warnings

import onnx
import onnxruntime
import torch
from onnxruntime.training import api, artifacts, onnxblock

from harness import toy
from harness.proof import expected_provider

ON_CPU = "ONNX Runtime's training API takes no ROCm device, so this ran on the CPU provider"


def generate(folder, model, loss, optimizer=None, frozen=()):
    """Write the model's training, evaluation and optimizer graphs and its checkpoint into the folder."""
    exported = io.BytesIO()
    torch.onnx.export(
        model,
        torch.zeros(1, toy.FEATURES),
        exported,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": {0: "rows"}, "output": {0: "rows"}},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
    )
    with _inside(folder):  # onnxblock keeps a scratch file under a fixed name in the working folder
        artifacts.generate_artifacts(
            onnx.load_from_string(exported.getvalue()),
            requires_grad=[name for name in toy.weights(model) if name not in frozen],
            frozen_params=list(frozen),
            loss=loss,
            optimizer=optimizer or onnxblock.optim.AdamW(eps=toy.ADAM["eps"]),
            artifact_directory=folder,
        )


def adamw(model, betas=(0.9, 0.999), weight_decay=0.0):
    """PyTorch's Adam, made to step as ORT's AdamW block: epsilon precedes the bias correction, and decay comes last."""
    optimizer = torch.optim.Adam(model.parameters(), betas=betas, **toy.ADAM)
    (settings,) = optimizer.param_groups
    steps = itertools.count(1)

    def correct_epsilon(*_):
        settings["eps"] = toy.ADAM["eps"] / (1 - betas[1] ** next(steps)) ** 0.5

    def decay(*_):
        for weight in toy.weights(model).values():
            weight.mul_(1 - settings["lr"] * weight_decay)

    optimizer.register_step_pre_hook(correct_epsilon)
    optimizer.register_step_post_hook(decay)
    return optimizer


@contextlib.contextmanager
def _inside(folder):
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


class Trainer:
    """Trains from the files of `generate`. Batches are torch tensors on the CPU, wherever ORT computes."""

    def __init__(self, folder, device, checkpoint="checkpoint"):
        if os.environ["ORTROCM_BACKEND"] == "rocm":
            warnings.warn(ON_CPU, stacklevel=1)
            device = torch.device("cpu")
        else:
            provider = expected_provider()
            assert provider in onnxruntime.get_available_providers(), f"this ORT has no {provider}"
        self.device = device
        self.state = api.CheckpointState.load_checkpoint(folder / checkpoint)
        self.module = api.Module(folder / "training_model.onnx", self.state, folder / "eval_model.onnx", str(device))
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)

    def loss(self, batch):
        return torch.from_numpy(self.module(*(tensor.numpy() for tensor in batch)))

    def train(self, data):
        """Take one step for each batch, and return the losses."""
        self.optimizer.set_learning_rate(toy.ADAM["lr"])
        losses = []
        for batch in data:
            self.module.lazy_reset_grad()
            losses.append(self.loss(batch))
            self.optimizer.step()
        places = {parameter._parameter.data.device_name().lower() for _, parameter in self.state.parameters}
        assert places == {self.device.type}, f"ONNX Runtime trained on {places} instead of {self.device.type}"
        return torch.stack(losses)

    def weights(self):
        return {name: torch.tensor(parameter.data) for name, parameter in self.state.parameters}

    def gradients(self):
        return {name: torch.tensor(parameter.grad) for name, parameter in self.state.parameters}
