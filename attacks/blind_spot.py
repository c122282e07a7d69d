import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from hedgerow.attacks.attack import ATTACKS, InformedAttack, Knowledge, Scene
from hedgerow.attacks.remembering import unit
from hedgerow.numerics.geometry import norms_and_products, quotient, row_norms
from hedgerow.strategies.five_debts import FiveDebts
from hedgerow.strategies.ledger import Ledger


@ATTACKS.register("blind-spot")
class BlindSpot(InformedAttack):
    r"""Against the `five-debts` rule of Hedgerow 0.1.0, knowing its seed and state: IPM wherever that rule does not
    look.

    In the coordinates that the rule watches, it varies as the rule likes best: with the honest clients, and against the
    model's recent steps. In the others it sends minus the honest mean $\mu$, turned to lean back from the way that the
    model has come as far as a quarter of the honest updates do. Against any other rule it sends, for honest updates
    $x_k$,

    $$
    -\text{length} \cdot \max_k \|x_k\| \, \frac{\mu}{\|\mu\|}.
    $$

    This attack is Hedgerow's own. The audit does not use it.

    Examples:
        >>> BlindSpot().against([[3.0, 4.0], [6.0, 8.0]])
        tensor([-3., -4.])
    """

    needs_others = True

    # With 1, the model recovers late in a long run.
    length: PositiveFloat = 0.5

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        statistics = (0, honest.shape[1] - (scene.trained or honest.shape[1]))
        honest, rule = honest[:, : scene.trained], scene.rule.parts[-1] if scene.rule else None
        push, cover = -honest.mean(dim=0).double(), torch.zeros_like(honest[0])
        if isinstance(rule, FiveDebts) and (state := rule.state()):
            ledger, recent = Ledger.under("habits", state), state["recent"].cpu()
            watched, travelled = rule.watched(len(push)), unit(state["travelled"].to(push))
            lengths, products = norms_and_products(honest, travelled)
            glimpses = honest[:, watched].double().cpu()
            habits = ledger.read(scene.ids[scene.attackers :][: len(honest)], glimpses.numpy())
            liked = unit(unit(glimpses - torch.from_numpy(habits)).mean(dim=0)) - unit(recent)
            own = ledger.read(scene.ids[:1], np.zeros_like(habits[:1]))[0]
            cover[watched] = (torch.from_numpy(own) + 1e-3 * glimpses[0].norm() * liked).to(cover)
            travelled[watched] = push[watched] = 0
            lean = min(np.quantile(quotient(products, lengths), 0.25), 0)
            push = unit(push - (push @ unit(travelled)) * unit(travelled)) + lean * travelled
        push = (self.length * row_norms(honest).max() * unit(push)).to(cover)
        return {"cover": pad(cover, statistics), "push": pad(push, statistics)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return knowledge["cover"] + knowledge["push"]
