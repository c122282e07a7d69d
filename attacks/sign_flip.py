import torch
from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.attacks.attack import ATTACKS, Attack
from hedgerow.attacks.work import TrainingHooks


@ATTACKS.register("sign-flip")
class SignFlip(Attack):
    r"""Climbs the loss on the attacker's own data, at every local step.

    $$
    w \leftarrow w + \eta \nabla \ell(w)
    $$

    This is as in the paper and its code. Some libraries give the same name to minus the honest mean, which is
    `ipm:epsilon=1` here.

    Many steps of ascent overflow, and the server drops an update that is not finite, so the attack would do nothing.
    A local step therefore has no gradient if its loss has overflowed, or is above `limit` where one is given. The
    authors' code uses 1e5, which can make the attack weaker. FedSGD takes no local steps, so it has no limit.

    Paper: Li, Ngai and Voigt, "An Experimental Study of Byzantine-Robust Aggregation Schemes in Federated Learning",
    IEEE Transactions on Big Data 2023, section 3.4.

    Checked against the study's text and its code, `lishenghui/blades`.

    Examples:
        >>> import torch
        >>> SignFlip().on_gradient(descent := torch.tensor([[1.0, -2.0]]))
        >>> descent
        tensor([[-1.,  2.]])
    """

    limit: PositiveFloat | None = None

    def on_gradient(self, descent: Tensor) -> None:
        descent.neg_()

    def _training_hooks(self) -> TrainingHooks:
        limit = min(self.limit or torch.inf, torch.finfo(torch.float32).max)
        hooks, only_negates = super()._training_hooks(), type(self).on_gradient is SignFlip.on_gradient
        return (hooks._replace(on_gradient=Tensor.neg_, sign=-1) if only_negates else hooks)._replace(loss_limit=limit)
