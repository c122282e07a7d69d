"""Under compression, the server's model moves only in steps that it can send in one bit for each value."""

import torch
from torch import Tensor

from hedgerow.aggregation.trail import BUILT, Trail, mark_of
from hedgerow.common.errors import InputError
from hedgerow.common.tensors import Tensors
from hedgerow.experiment.plan import Plan
from hedgerow.models.state import Values

_FORMAT = 1


class Downlink:
    """So the model that is scored and saved is the very one that the clients hold.

    A step is unbiased, and later training corrects its error. Adding that error to the next step as well would correct
    it twice, and make a model that learns quickly oscillate.
    """

    def __init__(self, plan: Plan, first: Values) -> None:
        self.trained, model = plan.layout.trained, first.weights[: plan.layout.trained].cpu()
        # No client can build another run's model.
        self.trail, model = (Trail((mark_of(model),)), model) if plan.config.start_from else Trail.from_built(model)
        self.first = self._with(first, model)
        self.holds: dict[int, int] = {}
        """The mark of the model on which each client was last asked to train."""
        self.unrecorded: dict[int, int] = {}
        """The bytes that each client has been sent since its last line in the record."""

    def moved(self, before: Values, after: Values, change: Tensor) -> Values:
        """In place of `after`, which is `change` away from `before`."""
        self.trail, moved = self.trail.moved(before.weights[: self.trained].cpu(), change[: self.trained].cpu())
        return self._with(after, moved)

    def charge(self, client: int, size: int) -> None:
        self.unrecorded[client] = self.unrecorded.get(client, 0) + size

    def note_request(self, client: int) -> None:
        """Count what brings this client up to date. Only an engine can know that it needed more."""
        steps = self.trail.between(self.holds.get(client, BUILT), self.trail.marks[-1])
        self.charge(client, 4 * self.trained if steps is None else sum(map(len, steps)))
        self.holds[client] = self.trail.marks[-1]

    def _with(self, values: Values, model: Tensor) -> Values:
        return values._replace(weights=torch.cat([model.to(values.weights.device), values.weights[self.trained :]]))

    def state(self) -> dict[str, Tensor]:
        tables = {"holds": self.holds, "unrecorded": self.unrecorded}
        state = {name: torch.tensor([*table.items()], dtype=torch.int64) for name, table in tables.items()}
        return state | self.trail.state() | {"format": torch.tensor(_FORMAT)}

    def restore(self, state: Tensors) -> None:
        if int(state["format"]) > _FORMAT:
            raise InputError("the checkpoint's compression is in a later format than this Hedgerow reads; upgrade it")
        self.trail = Trail.restored(state, self.trained)
        self.holds, self.unrecorded = dict(state["holds"].tolist()), dict(state["unrecorded"].tolist())
