"""LEAF's reference models. Glorot's initialisation is TensorFlow's default, which LEAF's learning rates assume."""

import torch
from torch import Tensor, nn

from .objectives import PADDING


def glorot(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.LSTM):
            for name, parameter in module.named_parameters():
                (nn.init.zeros_ if "bias" in name else nn.init.xavier_uniform_)(parameter)
        if isinstance(module, nn.LSTM):
            # Forget gates start open. PyTorch has two biases where TensorFlow has one, and each takes half.
            for name, parameter in module.named_parameters():
                if "bias" in name:
                    parameter.detach()[module.hidden_size : 2 * module.hidden_size] = 0.5
    return model


def femnist_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    return glorot(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 2048), nn.ReLU(), nn.Linear(2048, 62)))


def celeba_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (3, 32, 32, 32):
        normalise = nn.BatchNorm2d(32, eps=1e-3, track_running_stats=False)
        layers += [nn.Conv2d(inputs, 32, 3, padding=1), normalise, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    return glorot(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 6 * 6, 2)))


class StackedLSTM(nn.Module):
    """An embedding and two LSTM layers, with logits at every position."""

    def __init__(self, tokens: int, embedding: int, hidden: int, head: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, embedding)
        self.lstm = glorot(nn.LSTM(embedding, hidden, num_layers=2, batch_first=True))
        self.head = glorot(head)

    def states(self, tokens: Tensor) -> Tensor:
        return self.lstm(self.embedding(tokens))[0]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.states(tokens))


class NextCharacter(StackedLSTM):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.states(tokens)[:, -1])


class Sentiment(StackedLSTM):
    """Reads the state at the last word, not after the padding."""

    def forward(self, tokens: Tensor) -> Tensor:
        last = ((tokens != PADDING).sum(dim=1) - 1).clamp(min=0)
        return self.head(self.states(tokens)[torch.arange(len(tokens), device=tokens.device), last])
