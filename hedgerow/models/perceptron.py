"""The multilayer perceptron."""

from itertools import pairwise

from torch import nn


def perceptron(*widths: int, dropout: float = 0.0) -> nn.Sequential:
    """Linear layers from widths[0] inputs to widths[-1] logits, with ReLU and dropout after each hidden one."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))
