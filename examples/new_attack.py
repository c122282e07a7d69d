"""An attack of your own: hedgerow run --plugin examples/new_attack.py --attack opposite-signs:size=0.05"""

from pydantic import PositiveFloat
from torch import Tensor

from hedgerow.attacks import ATTACKS, InformedAttack, Knowledge, Scene


@ATTACKS.register("opposite-signs")
class OppositeSigns(InformedAttack):
    """Pushes every coordinate equally hard against the honest mean."""

    size: PositiveFloat = 0.01

    def observe(self, honest: Tensor, scene: Scene) -> dict[str, Tensor]:
        return {"mean": honest.mean(dim=0)}

    def forge(self, knowledge: Knowledge) -> Tensor:
        return -self.size * knowledge["mean"].sign()
