"""Stages for the tests, as one plugin file."""

import torch

from hedgerow.aggregation.stages import STAGES, Malformed, Stage


@STAGES.register("bytes")
class Bytes(Stage):
    """One byte for each value, with signs that both halves draw, and what rounding lost added to the next update."""

    feedback: bool = True
    longest: float = 1e9

    def memory_size(self, trained):
        return trained * self.feedback

    def send(self, payload, context):
        update = payload["update"] + (context.memory if self.feedback else 0)
        scale = update.abs().max().clamp_min(1e-12) / 127
        levels = (update / scale).round()
        if self.feedback:
            context.memory.copy_(update - levels * scale)
        return {"levels": (levels * self.signs(context)).to(torch.int8), "scale": scale}

    def receive(self, payload, context):
        update = payload["levels"] * self.signs(context) * payload["scale"]
        if update.norm() > self.longest:
            raise Malformed("it is too long")
        return {"update": update}

    def signs(self, context):
        return torch.from_numpy(context.random.choice([-1, 1], len(context.model))).float()


@STAGES.register("jitter")
class Jitter(Stage):
    def on_step(self, descent, weights, context):
        descent.add_(torch.randn_like(descent), alpha=0.01)

    def on_update(self, update, context):
        update.add_(torch.randn_like(update), alpha=0.001)


@STAGES.register("pull")
class Pull(Stage):
    def on_step(self, descent, weights, context):
        descent.add_(context.model - weights, alpha=0.5)


@STAGES.register("mute")
class Mute(Stage):
    def on_update(self, update, context):
        update.zero_()


@STAGES.register("spy")
class Spy(Stage):
    def memory_size(self, trained):
        return trained

    def on_update(self, update, context):
        context.memory.copy_(update)


@STAGES.register("lookup")
class Lookup(Stage):
    def send(self, payload, context):
        return {"place": torch.tensor([0])}

    def receive(self, payload, context):
        return {"update": torch.zeros_like(context.model).index_fill(0, payload["place"], 1)}


@STAGES.register("counting")
class Counting(Stage):
    def on_update(self, update, context):
        self.calls = getattr(self, "calls", 0) + 1


@STAGES.register("returning")
class Returning(Stage):
    def on_update(self, update, context):
        return update / 2


@STAGES.register("one-sided")
class OneSided(Stage):
    def send(self, payload, context):
        return {"update": payload["update"] / 2}
