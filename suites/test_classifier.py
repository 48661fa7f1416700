"""A small network learns handwritten digits under ORTModule, as well as it does in PyTorch."""

import os

import torch
from harness import digits, toy
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule
from torch import nn

ACCURACY = 0.93
STEPS = 400
ROWS = 128


def classifier(pixels, device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)


def fit(model, data, test_images):
    """Train the model, and return its losses and its answers for the test images."""
    losses = toy.train(model, torch.optim.Adam(model.parameters(), 0.003), data, nn.functional.cross_entropy)
    model.eval()
    with torch.no_grad():
        return losses, model(test_images).argmax(1).cpu()


def test_reaches_the_accuracy(device):
    (images, labels), (test_images, test_labels) = digits.load(os.environ.get("MNIST_DIR"))
    picks = torch.randint(len(labels), (STEPS, ROWS), generator=torch.Generator().manual_seed(0))
    data = [(images[rows].to(device), labels[rows].to(device)) for rows in picks]
    model, reference = (classifier(images.shape[1], device) for _ in range(2))

    with ort_runs(STEPS, evaluations=1):
        losses, answers = fit(ORTModule(model), data, test_images.to(device))

    expected_losses, expected_answers = fit(reference, data, test_images.to(device))
    assert (answers == test_labels).float().mean().item() >= ACCURACY
    # Rounding errors grow over hundreds of steps: compare the first losses closely, and the final answers loosely.
    toy.assert_close(losses[:10], expected_losses[:10], rtol=1e-3)
    assert (answers == expected_answers).float().mean().item() >= 0.97
