"""A run's stages in their order, and one client's update on its way through them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from hedgerow.common.attributes import Watch
from hedgerow.common.errors import InputError, excerpt
from hedgerow.common.layout import Layout
from hedgerow.common.randomness import Purpose, plugin_draws, stream
from hedgerow.common.tensors import Tensors, pack, unpack

from .compression import Compression
from .privacy import Privacy
from .stages import UPDATE, Malformed, Stage, StageContext

Form = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Pipeline:
    """Each client has one vector of memory. The algorithm has its first `reserved` values, and the stages the rest."""

    def __init__(self, stages: Sequence[Stage], layout: Layout, device: torch.device, seed: int, reserved: int) -> None:
        self.stages, self.layout, self.seed, self.reserved = stages, layout, seed, reserved
        edges = list(accumulate((stage.memory_size(layout.trained) for stage in stages), initial=reserved))
        self.memory_size, self.memory_parts = edges[-1], [slice(*ends) for ends in pairwise(edges)]
        self.watches = [Watch(stage, stage.name) for stage in stages]
        self.alters_steps = any(stage.defines("on_step") for stage in stages)
        self.encodes = any(stage.defines("receive") for stage in stages)
        self.compresses = any(isinstance(stage, Compression) for stage in stages)
        self.forms: list[Form] = []
        """Of the payload before each stage, and after the last."""
        self.update_bytes = 4 * layout.size
        """On the wire."""
        if self.encodes:
            # One made-up update fixes every size, so that no reply has a say in them.
            update = torch.from_numpy(stream(seed, Purpose.STAGE).standard_normal(layout.size, "float32")).to(device)
            payloads = Passage(self, 0, 1, 1.0, update.clone(), update.new_zeros(self.memory_size)).payloads(update)
            self.forms, self.update_bytes = [_form_of(payload) for payload in payloads], len(pack(payloads[-1]))


class Passage:
    """One client's round. The server's half has no `memory`."""

    def __init__(
        self, pipeline: Pipeline, client: int, number: int, rate: float, weights: Tensor, memory: Tensor | None = None
    ) -> None:
        self.pipeline, self.device, layout = pipeline, weights.device, pipeline.layout
        memory, model = weights.new_empty(0) if memory is None else memory, weights[: layout.trained]
        random = stream(pipeline.seed, Purpose.STAGE, client, number)
        self._keys = random.integers(2**63, size=(len(pipeline.stages), 2)).tolist()
        """For each stage: one for its defence, and one that its two halves share."""
        if pipeline.stages and isinstance(pipeline.stages[0], Privacy):
            # A client may add privacy that its server knows nothing of, and their other stages must still draw alike.
            self._keys.insert(0, self._keys.pop())
        self._contexts = [
            StageContext(client, number, rate, model, layout.layers, stream(key, Purpose.STAGE), memory[part])
            for (key, _), part in zip(self._keys, pipeline.memory_parts, strict=True)
        ]

    def on_step(self, descent: Tensor, weights: Tensor) -> None:
        for place, context in enumerate(self._contexts):
            self._call(place, "on_step", context, descent, weights)

    def on_update(self, update: Tensor) -> None:
        for place, context in enumerate(self._contexts):
            self._call(place, "on_update", context, update[: self.pipeline.layout.trained])

    def payloads(self, update: Tensor) -> list[Tensors]:
        payloads: list[Tensors] = [{UPDATE: update}]
        for place, stage in enumerate(self.pipeline.stages):
            payloads.append(sent := self._call(place, "send", self._shared(place), dict(payloads[-1])))
            if _form_of(sent) == {}:
                raise InputError(f"{stage.name}: send must return a dictionary of tensors, not {excerpt(sent, 40)}")
        return payloads

    def encode(self, update: Tensor) -> bytes:
        return pack(self.payloads(update)[-1])

    def decode(self, content: object) -> Tensor:
        """The update, whatever a client has sent. Raises `Malformed`."""
        try:
            payload = unpack(content, self.device)
        except ValueError:
            raise Malformed("its payload is missing or unreadable") from None
        if _form_of(payload) != self.pipeline.forms[-1]:
            raise Malformed("its payload has other names, shapes or types than the stages always send")
        for place, stage in reversed(list(enumerate(self.pipeline.stages))):
            try:
                payload = self._call(place, "receive", self._shared(place), payload)
            except (Malformed, InputError):
                raise
            except Exception as error:  # Such as an index out of range, which must not end the run.
                raise Malformed(f"{stage.name} cannot decode it: {type(error).__name__}: {excerpt(error)}") from None
            if _form_of(payload) != self.pipeline.forms[place]:
                raise Malformed(f"{stage.name} did not restore the names, shapes and types that its send was given")
        return payload[UPDATE]

    def _shared(self, place: int) -> StageContext:
        return replace(self._contexts[place], random=stream(self._keys[place][1], Purpose.STAGE))

    def _call(self, place: int, hook: str, context: StageContext, *given: Any) -> Any:
        stage = self.pipeline.stages[place]
        if not stage.defines(hook):
            return given[0]
        with plugin_draws(stage, int(context.random.integers(2**63)), Purpose.STAGE, device=self.device):
            result = getattr(stage, hook)(*given, context)
        if self.pipeline.watches[place].changed:
            raise InputError(
                f"{stage.name}: {hook} wrote to the stage's attributes, which clients would share and a checkpoint "
                "would lose; define memory_size, and write to context.memory"
            )
        if hook.startswith("on_") and result is not None and result is not given[0]:
            raise InputError(f"{stage.name}: {hook} must alter its first argument in place, as with copy_ or add_")
        return result


def _form_of(payload: object) -> Form:
    """Empty for anything but named tensors."""
    if not isinstance(payload, dict) or not all(isinstance(value, Tensor) for value in payload.values()):
        return {}
    return {key: (tuple(value.shape), value.dtype) for key, value in payload.items()}
