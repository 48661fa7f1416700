"""A small regression problem, a training loop, and comparisons with plain PyTorch."""

import torch
from torch import nn

FEATURES, HIDDEN, TARGETS = 8, 16, 4
STEPS = 4
# With its usual epsilon Adam ignores the gradients' scale, and a sum over the ranks would pass for their mean.
ADAM = {"lr": 0.05, "eps": 0.01}


def network(device, seed=0):
    """Four linear layers. The same seed gives the same weights on any device."""
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(width, HIDDEN), nn.Tanh()) for width in (FEATURES, HIDDEN, HIDDEN)]
    return nn.Sequential(*blocks, nn.Linear(HIDDEN, TARGETS)).to(device)


def batches(device, rows=16, steps=STEPS):
    """A list of (inputs, targets), the same in every process."""
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(FEATURES, TARGETS, generator=generator)
    inputs = torch.randn(steps, rows, FEATURES, generator=generator)
    return list(zip(inputs.to(device), torch.sin(inputs @ mixing).to(device), strict=True))


def share(data, part, parts):
    """One of several equal parts of every batch."""
    return [(inputs[part::parts].contiguous(), targets[part::parts].contiguous()) for inputs, targets in data]


def adam(model):
    return torch.optim.Adam(model.parameters(), **ADAM)


def backward(model, batch, loss_fn=nn.functional.mse_loss):
    """Add one batch's gradients to the model's, and return its loss."""
    inputs, targets = batch
    loss = loss_fn(model(inputs), targets)
    loss.backward()
    return loss.detach()


def train(model, optimizer, data, loss_fn=nn.functional.mse_loss):
    """Take one step for each batch, and return the losses."""
    losses = []
    for batch in data:
        optimizer.zero_grad()
        losses.append(backward(model, batch, loss_fn))
        optimizer.step()
    return torch.stack(losses)


def trained_by_pytorch(device, data):
    """The reference: the network after plain PyTorch has trained it in one process."""
    model = network(device)
    train(model, adam(model), data)
    return model


def weights(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    """Compare tensors, or lists or dicts of them. The defaults allow for float32 sums taken in another order."""
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_device=False)


def assert_same_weights(model, reference):
    assert_close(weights(model), weights(reference))


class Unexportable(nn.Module):
    """A layer whose operator has no counterpart in ONNX."""

    def forward(self, inputs):
        return torch.special.i0e(inputs)
