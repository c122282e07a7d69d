import numpy as np
import torch
from torch.nn import functional

from hedgerow.common.layout import Layout
from hedgerow.models.cct import HEADS, TOKENS, WIDTH, EncoderBlock
from hedgerow.models.objectives import Objective
from hedgerow.tasks import CIFAR10, build_model
from hedgerow.training.descent import LoopDescent, VmapDescent
from hedgerow.training.dropout import key_dropout


def test_both_ways_of_attending_agree_with_pytorch_and_drop_the_same_weights():
    block = EncoderBlock(0.0)
    streams, ways = key_dropout(block), (block._head_by_head, block._heads_together)
    projected = torch.randn(3, TOKENS, 3 * WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results = []
    for attend in ways:
        streams.randoms = [np.random.default_rng(0)]
        results.append([output := attend(projected), *torch.autograd.grad(output.square().sum(), projected)])
    torch.testing.assert_close(*results)

    block.eval()
    heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in projected.chunk(3, dim=-1)]
    expected = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    assert not torch.allclose(results[0][0], expected, atol=0.01)
    for attend in ways:
        torch.testing.assert_close(attend(projected), expected)


def test_a_loop_and_vmap_agree_and_bfloat16_comes_close():
    model, updates = build_model("reference", CIFAR10(), 0), []
    layout = Layout.of_model(model)
    images = torch.randn(2, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for kind, precision in ((LoopDescent, torch.float32), (VmapDescent, torch.float32), (LoopDescent, torch.bfloat16)):
        descent, randoms = kind(model, layout, Objective()), [np.random.default_rng(client) for client in range(2)]
        descent.precision = precision
        updates.append(torch.empty(2, layout.size))
        descent(layout.flatten(model.state_dict()), images, torch.arange(6).view(2, 3), randoms, updates[-1])
    loop, batched, halved = updates
    assert (batched - loop).norm() < 1e-3 * loop.norm()
    assert 0 < (halved - loop).norm() < 0.2 * loop.norm()
