"""What a client does with the model, and what the server does with the aggregate."""

from hedgerow.training.work import LocalWork

from .algorithm import ALGORITHMS, Algorithm, make_algorithm
from .client_momentum import ClientMomentum
from .fedadam import FedAdam
from .fedavg import FedAvg, FedSGD, Minibatch
from .fedprox import FedProx
from .local import Local
from .mocha import Mocha
from .pooled import Pooled
from .reptile import Reptile
from .scaffold import Scaffold

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "ClientMomentum",
    "FedAdam",
    "FedAvg",
    "FedProx",
    "FedSGD",
    "Local",
    "LocalWork",
    "Minibatch",
    "Mocha",
    "Pooled",
    "Reptile",
    "Scaffold",
    "make_algorithm",
]
