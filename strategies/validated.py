import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from hedgerow.numerics.geometry import norms_and_products, quotient
from hedgerow.strategies import evidence
from hedgerow.strategies.agreement_filter import ALIGNMENT_RATE, OPPOSED, AgreementFilter, Opposition
from hedgerow.strategies.context import RoundContext
from hedgerow.strategies.ledger import Ledger
from hedgerow.strategies.rule import RULES
from hedgerow.strategies.state import State
from hedgerow.strategies.trusting import Trusting

UNHELPFUL = "its updates go against the server's trusted samples; check its labels, and that the samples cover its data"


@RULES.register("validated")
class Validated(AgreementFilter, Trusting):
    r"""`agreement-filter`, with samples that only the server holds to settle who contradicts whom.

    Let $h_k$ be a running average of client $k$'s cosine with the server's own update, $M$ the median of those, and $D$
    their median distance from it. The client's penalty for contradiction is at least

    $$\min\left(7, \; 2 \left(\frac{\max(0, b - h_k)}{\max(0.3 M, 0.05)}\right)^2\right), \qquad
    b = \min(M / 4, \; M - D / 2, \; M - 0.05),$$

    and its weight is divided by the exponential of that. This is the only difference. Agreeing with the server earns
    nothing and excuses nothing, so attackers who learn its update meet all of `agreement-filter`, whose bounds hold as
    they are. This rule is Hedgerow's own.

    Examples:
        On a bare matrix, set `reference` to the server's own update before each call.

        >>> import torch
        >>> from hedgerow.strategies import make_rule
        >>> rule = make_rule("validated", f=1)
        >>> rule.reference = torch.tensor([1.0, 0.0])
        >>> rule.aggregate(torch.tensor([[3.0, 4.0], [3.0, -4.0], [-900.0, 0.0]])).trust.round(2).tolist()
        [0.5, 0.5, 0.0]
    """

    mechanisms = (*AgreementFilter.mechanisms, "server data")
    compares_pairs = True
    withholds_samples = True

    samples: PositiveInt = 200

    def _opposition(
        self, contradiction: np.ndarray, updates: Tensor, context: RoundContext, state: State
    ) -> Opposition:
        own, ledger = self.reference_for(updates, context), Ledger.under("help", state)
        if not (length := float(torch.linalg.vector_norm(own))):
            return Opposition({OPPOSED: contradiction}, {"help": ledger})
        lengths, products = norms_and_products(updates, own / length)
        rounds, helps = ledger.read(context.ids, np.zeros((len(updates), 2))).T
        helps = helps + np.maximum(ALIGNMENT_RATE, 1 / (rounds + 1)) * (quotient(products, lengths) - helps)
        # The holders of a neglected class come to agree with the server, so a doubt here corrects itself.
        penalties = {UNHELPFUL: evidence.shortfall(helps, spreads=0.5), OPPOSED: contradiction}
        return Opposition(penalties, {"help": ledger.written(context.ids, np.column_stack([rounds + 1, helps]))})
