"""Loss and optimizer blocks, and the artifacts generated from them, train as PyTorch does."""

import onnxruntime
import pytest
import torch
from harness import toy
from harness.proof import expected_provider
from harness.training_api import Trainer, adamw, generate
from onnxruntime.training import artifacts, onnxblock
from torch.nn import functional

MSE = artifacts.LossType.MSELoss
CLIP = 0.05

# ORT's loss, PyTorch's, and what turns the regression targets into that loss's.
LOSSES = {
    "mse": (MSE, functional.mse_loss, torch.clone),
    "l1": (artifacts.LossType.L1Loss, functional.l1_loss, torch.clone),
    "cross_entropy": (artifacts.LossType.CrossEntropyLoss, functional.cross_entropy, lambda y: y.argmax(1)),
    "bce": (artifacts.LossType.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, torch.sigmoid),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradients(device, tmp_path, name):
    ort_loss, torch_loss, convert = LOSSES[name]
    inputs, targets = toy.batches("cpu")[0]
    batch = inputs, convert(targets)
    model = toy.network("cpu")
    generate(tmp_path, model, ort_loss)
    trainer = Trainer(tmp_path, device)

    toy.assert_close(trainer.train([batch])[0], toy.backward(model, batch, torch_loss))
    toy.assert_close(trainer.gradients(), toy.gradients(model))


def test_sgd(device, tmp_path):
    model = toy.network("cpu")
    data = toy.batches("cpu")
    generate(tmp_path, model, MSE, artifacts.OptimType.SGD)
    trainer = Trainer(tmp_path, device)

    toy.assert_close(trainer.train(data), toy.train(model, torch.optim.SGD(model.parameters(), toy.ADAM["lr"]), data))
    toy.assert_close(trainer.weights(), toy.weights(model))


def test_adamw_with_decay_and_clipping(device, tmp_path):
    model = toy.network("cpu")
    data = toy.batches("cpu")
    settings = {"betas": (0.8, 0.9), "weight_decay": 0.1}
    block = onnxblock.optim.AdamW(**settings, eps=toy.ADAM["eps"], clip_grad=onnxblock.optim.ClipGradNorm(CLIP))
    generate(tmp_path, model, MSE, block)
    trainer = Trainer(tmp_path, device)
    optimizer = adamw(model, **settings)
    norms = []
    optimizer.register_step_pre_hook(lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))

    toy.assert_close(trainer.train(data), toy.train(model, optimizer, data))
    toy.assert_close(trainer.weights(), toy.weights(model))
    assert min(norms) > CLIP, "the gradients were too small to be clipped"


def test_artifacts_with_a_frozen_layer_train_evaluate_and_export(device, tmp_path):
    model = toy.network("cpu")
    *data, unseen = toy.batches("cpu")
    model[0].requires_grad_(False)
    generate(tmp_path, model, MSE, frozen=[name for name, p in model.named_parameters() if not p.requires_grad])
    trainer = Trainer(tmp_path, device)

    trainer.train(data)
    trainer.module.eval()
    trainer.module.export_model_for_inferencing(tmp_path / "trained.onnx", ["output"])
    session = onnxruntime.InferenceSession(tmp_path / "trained.onnx", providers=[expected_provider()])

    toy.train(model, adamw(model), data)
    inputs, targets = unseen
    expected = model(inputs).detach()
    assert session.get_providers()[0] == expected_provider()
    toy.assert_close(trainer.weights(), toy.weights(model))
    toy.assert_close(trainer.loss(unseen), functional.mse_loss(expected, targets))
    toy.assert_close(torch.from_numpy(session.run(None, {"input": inputs.numpy()})[0]), expected)
