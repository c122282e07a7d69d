"""Compression of each update, as a stage. `trail.py` is its counterpart for the model."""

import torch

from hedgerow.common.tensors import Tensors
from hedgerow.numerics import one_bit

from .stages import UPDATE, Stage, StageContext

# A model with fewer trained values is about as long as the headers around it, and travels as it is.
FEWEST_VALUES = one_bit.BLOCK

_CODE, _EXACT = "code", "exact"


class Compression(Stage):
    """One bit for each trained value. Running statistics stay exact, since noise could make a variance negative.

    No spec names it. Only the setting `compression` switches it on, so that it comes last.
    """

    def send(self, payload: Tensors, context: StageContext) -> Tensors:
        update, trained = payload[UPDATE], len(context.model)
        code = {_CODE: one_bit.encode(update[:trained], context.random)}
        return code | ({_EXACT: update[trained:]} if trained < len(update) else {})

    def receive(self, payload: Tensors, context: StageContext) -> Tensors:
        update = one_bit.decode(payload[_CODE], len(context.model), context.random).to(context.model.device)
        return {UPDATE: torch.cat([update, payload[_EXACT]]) if _EXACT in payload else update}
