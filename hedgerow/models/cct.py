"""The Compact Convolutional Transformer CCT-2/3x2 (Hassani et al., 2021), as the study sized it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 128
HEADS = 2
TOKENS = 64
_SCALE = (WIDTH // HEADS) ** -0.5


class CCT(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.tokeniser = nn.Sequential(*_convolution(3, 64), *_convolution(64, WIDTH))
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(TOKENS, WIDTH), std=0.2))
        self.blocks = nn.Sequential(EncoderBlock(stochastic_depth=0.0), EncoderBlock(stochastic_depth=0.1))
        self.norm = nn.LayerNorm(WIDTH)
        self.pool = _linear(WIDTH, 1)
        self.head = _linear(WIDTH, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.tokeniser(images).flatten(2).transpose(1, 2) + self.positions
        tokens = self.norm(self.blocks(tokens))
        return self.head((self.pool(tokens).softmax(dim=1) * tokens).sum(dim=1))


class EncoderBlock(nn.Module):
    def __init__(self, stochastic_depth: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_key_value = _linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_dropout = nn.Dropout(0.1)
        self.projection = _linear(WIDTH, WIDTH)
        self.stream_norm = nn.LayerNorm(WIDTH)
        self.expand = _linear(WIDTH, WIDTH)
        self.contract = _linear(WIDTH, WIDTH)
        self.branch_dropout = nn.Dropout(stochastic_depth)

    def forward(self, tokens: Tensor) -> Tensor:
        # Unusually, the second norm is on the residual stream itself.
        tokens = self.stream_norm(tokens + self._sometimes(self._attend(self.attention_norm(tokens))))
        return tokens + self._sometimes(self.contract(functional.gelu(self.expand(tokens))))

    def _attend(self, tokens: Tensor) -> Tensor:
        attend = self._head_by_head if tokens.is_cpu else self._heads_together
        return self.projection(attend(self.query_key_value(tokens)))

    def _heads_together(self, projected: Tensor) -> Tensor:
        query, key, value = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (query * _SCALE @ key.transpose(-1, -2)).softmax(dim=-1)
        return (self.attention_dropout(attention) @ value).transpose(1, 2).flatten(2)

    def _head_by_head(self, projected: Tensor) -> Tensor:
        """The same values. A CPU multiplies one head's columns where they lie, and would copy those of several."""
        parts, zero = projected.split(WIDTH // HEADS, dim=-1), projected.new_zeros(())
        kept = self.attention_dropout(projected.new_ones(()).expand(len(projected), HEADS, TOKENS, TOKENS))
        heads = []
        for head in range(HEADS):
            query, key, value = parts[head::HEADS]
            attention = torch.baddbmm(zero, query, key.mT, beta=0, alpha=_SCALE).softmax(dim=-1)
            heads.append(attention * kept[:, head] @ value)
        return torch.cat(heads, dim=-1)

    def _sometimes(self, branch: Tensor) -> Tensor:
        """Stochastic depth: dropout of a sample's whole branch."""
        if not (self.training and self.branch_dropout.p):
            return branch
        return branch * self.branch_dropout(branch.new_ones(len(branch), 1, 1))


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    # Pooling before ReLU gives the same values as after it, from a quarter of the work.
    return [convolution, nn.MaxPool2d(3, stride=2, padding=1), nn.ReLU()]


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
