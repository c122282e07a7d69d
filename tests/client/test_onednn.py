import copy

import pytest
import torch
from torch import nn

from hedgerow.training.onednn import convolve_tokens


def results(layer, inputs):
    outputs = layer(inputs)
    return outputs, torch.autograd.grad(outputs.sin().mean(), [inputs, *layer.parameters()])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("shape", "convolves"),
    [((16, 7, 6), True), ((50, 1, 6), True), ((15, 7, 6), False), ((16, 2, 6), False), ((99, 6), False), ((6,), False)],
)
def test_a_linear_layer_keeps_its_values_gradients_and_hooks(shape, convolves, bias):
    plain = nn.Linear(6, 5, bias=bias)
    plain.register_forward_hook(lambda layer, inputs, outputs: outputs.mul_(2))
    convolve_tokens(fast := copy.deepcopy(plain))
    # Every other value, so that the inputs are not contiguous.
    inputs = torch.randn(*shape, 2, generator=torch.Generator().manual_seed(0))[..., 0].requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = results(fast, inputs)
    assert any(event.name == "aten::conv2d" for event in profile.events()) == convolves
    assert ours[0].is_contiguous()
    torch.testing.assert_close(ours, results(plain, inputs))


def test_a_layer_with_a_forward_of_its_own_keeps_it():
    layer = nn.Linear(2, 2)
    layer.forward = torch.neg
    convolve_tokens(layer)
    assert torch.equal(layer(torch.ones(16, 4, 2)), -torch.ones(16, 4, 2))
