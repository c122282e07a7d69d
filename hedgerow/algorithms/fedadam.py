from typing import Annotated

from pydantic import Field
from torch import Tensor

from hedgerow.common.limits import Decay
from hedgerow.common.tensors import Tensors

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("fedadam")
class FedAdam(Algorithm):
    r"""FedAvg with Adam on the server, which takes the aggregate for minus a gradient.

    With $d$ the aggregate, and starting from $m = 0$ and $v = \tau^2$:

    $$m \leftarrow \beta_1 m + (1 - \beta_1) d, \quad v \leftarrow \beta_2 v + (1 - \beta_2) d^2, \quad
    w \leftarrow w + \frac{\eta \, m}{\sqrt{v} + \tau}$$

    As in the paper's algorithm 2, neither average is corrected for its start.

    Paper: Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    eta: Annotated[float, Field(gt=0, le=10**6)] = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    tau: Annotated[float, Field(ge=1e-15, le=10**6)] = 1e-3

    def server_step(self, aggregate: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        m = self.beta1 * state.get("m", 0) + (1 - self.beta1) * aggregate
        v = self.beta2 * state.get("v", self.tau**2) + (1 - self.beta2) * aggregate.square()
        return self.eta * m / (v.sqrt() + self.tau), {"m": m, "v": v}
