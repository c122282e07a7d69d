"""Models as users write them. The perceptrons take 30 inputs, and the others take MNIST's images."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def normalised_perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


class FunctionalPerceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.last, self.first = nn.Linear(64, 10), nn.Linear(30, 64)

    def forward(self, x: Tensor) -> Tensor:
        return functional.log_softmax(self.last(torch.tanh(self.first(x.view(x.size(0), -1)))), dim=1)


class ResidualPerceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(30, 64), nn.Linear(64, 10)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        return self.last(x + self.block(x))


def two_convolutions(normalised: bool = False) -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 28))]
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), *[nn.BatchNorm2d(outputs)] * normalised]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.Linear(32 * 49, 64), nn.ReLU(), *[nn.Dropout(0.25)] * normalised, nn.Linear(64, 10)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def normalised_convolutions() -> nn.Module:
    return two_convolutions(normalised=True)


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.pool = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2, 2)
        self.hidden, self.last = nn.Linear(256, 120), nn.Linear(120, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(functional.relu(self.first(x.unsqueeze(1))))
        x = self.pool(functional.relu(self.second(x)))
        return self.last(functional.relu(self.hidden(x.view(-1, 256))))


class LSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows, self.last = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.rows(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows, self.places = nn.Linear(28, 32), nn.Parameter(torch.zeros(28, 32))
        self.encoder, self.last = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.encoder(self.rows(x) + self.places).mean(dim=1))
