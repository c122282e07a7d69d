"""The two algorithms of the study, and LEAF's variant of the second."""

from hedgerow.experiment.config import Training

from .algorithm import ALGORITHMS, Algorithm


@ALGORITHMS.register("fedavg")
class FedAvg(Algorithm):
    r"""Each client takes several steps of SGD, and sends its new weights minus the old.

    With $w$ the server's model, $w_k$ client $k$'s after its steps, and $A$ the rule:

    $$w \leftarrow w + A(w_1 - w, \ldots, w_n - w)$$

    Paper: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
    """


@ALGORITHMS.register("fedsgd")
class FedSGD(Algorithm):
    r"""Each client sends minus the gradient of one batch, and the server takes the step.

    With $g_k$ client $k$'s gradient, $\eta$ the learning rate and $A$ the rule:

    $$w \leftarrow w + \eta \, A(-g_1, \ldots, -g_n)$$

    Paper: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
    """

    sends_gradients = True


@ALGORITHMS.register("minibatch")
class Minibatch(FedSGD):
    """FedSGD on `batch_fraction` of each client's samples, as in LEAF."""

    def batch_size(self, settings: Training, samples: int) -> int:
        return max(int(settings.batch_fraction * samples), 1)
