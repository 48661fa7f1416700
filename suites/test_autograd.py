"""Custom autograd functions inside an ORTModule give PyTorch's outputs and gradients.

No backward below is its forward's true derivative, so ORT cannot pass by tracing through the function.
"""

import pytest
import torch
from harness import toy
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule
from torch import nn


class SineAndCosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.save_for_backward(inputs)
        return inputs.sin(), inputs.cos()

    @staticmethod
    def backward(ctx, sine_gradient, cosine_gradient):
        (inputs,) = ctx.saved_tensors
        return sine_gradient * inputs + 2 * cosine_gradient


class AddInPlace(torch.autograd.Function):
    """`total` must need no gradient: ORT 1.19 hands inputs over as leaves, which autograd refuses to overwrite."""

    @staticmethod
    def forward(ctx, total, inputs):
        ctx.mark_dirty(total)
        return total.add_(inputs)

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.mul_(3)


class Configurable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, inputs, method, shifts, power, negate):
        ctx.factor = scale + sum(shifts)
        outputs = getattr(inputs, method)().roll(shifts, (0, 1)) ** power * scale
        return -outputs if negate else outputs

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.factor, None, None, None, None


class Between(nn.Module):
    """Calls a function between two layers, so that ORT both feeds it and consumes its results."""

    def __init__(self, function, device):
        super().__init__()
        self.function = function
        self.before, *_, self.after = toy.network(device)

    def forward(self, inputs):
        return self.after(self.function(self.before(inputs) + 1))


USES = {
    "several_outputs": lambda hidden: torch.mul(*SineAndCosine.apply(hidden)),
    "unused_output": lambda hidden: SineAndCosine.apply(hidden)[1],
    "in_place": lambda hidden: AddInPlace.apply((hidden > 1).float(), hidden),
    "non_tensor_arguments": lambda hidden: Configurable.apply(0.5, hidden, "tanh", (1, 2), 3, True),
}


@pytest.mark.parametrize("use", USES)
def test_function_equals_pytorch(device, use):
    data = toy.batches(device)
    model = Between(USES[use], device)
    reference = Between(USES[use], device)

    with ort_runs(len(data)):
        losses = toy.train(ORTModule(model), toy.adam(model), data)

    toy.assert_close(losses, toy.train(reference, toy.adam(reference), data))
    toy.assert_close(toy.gradients(model), toy.gradients(reference))
    toy.assert_same_weights(model, reference)
