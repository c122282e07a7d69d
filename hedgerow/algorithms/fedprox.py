from typing import Annotated

from pydantic import Field

from hedgerow.training.work import LocalWork

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("fedprox")
class FedProx(Algorithm):
    r"""FedAvg with a pull back towards the server's model, for clients whose data differ.

    With $F_k$ its loss and $w$ the server's model, client $k$ descends on

    $$F_k(w_k) + \frac{\mu}{2} \|w_k - w\|^2$$

    Paper: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.
    """

    mu: Annotated[float, Field(ge=0, le=10**6)] = 0.01

    def train(self, work: LocalWork) -> None:
        work.descend(lambda descent, local, _: descent.add_(work.model - local, alpha=self.mu))
