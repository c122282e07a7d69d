from hedgerow.common.limits import Decay
from hedgerow.training.work import LocalWork

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("client-momentum")
class ClientMomentum(Algorithm):
    r"""FedSGD in which each client sends a running average of its gradients, whose smaller noise hides less.

    With $g_k$ its gradient, and starting from zero, client $k$ sends minus

    $$m_k \leftarrow \beta m_k + (1 - \beta) g_k$$

    Paper: Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", ICML 2021.
    """

    sends_gradients = remembers_clients = True

    beta: Decay = 0.9

    def train(self, work: LocalWork) -> None:
        update = work.gradient()
        update.copy_(work.memory.mul_(self.beta).add_(update, alpha=1 - self.beta))
