from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from hedgerow.attacks.attack import ATTACKS
from hedgerow.attacks.remembering import WithMemory
from hedgerow.attacks.triggered import Triggered
from hedgerow.attacks.work import AttackWork
from hedgerow.common.errors import InputError

# So many attackers each look through so many batches, and together they keep at most so many edge cases.
_LOOKING, _BATCHES, _KEPT = 10, 20, 100


@ATTACKS.register("edge-case")
class EdgeCase(Triggered, WithMemory):
    r"""Teaches the model to answer `target` for rare natural inputs. There is no pattern to find.

    The attackers pool their own samples of class `source`, or of every class but the target. With $m(x)$ the mean of
    an input's values, and $Q$ its quantile function in that pool, the edge cases are the brightest:

    $$
    m(x) \ge Q(1 - \text{tail}).
    $$

    They fill a `share` of each batch, labelled `target`. Success is measured on the test samples that pass the same
    bar, and is 0 if none does.

    It was checked against the authors' code for their black-box attack, and not against the paper. That code mixes
    about 100 clean samples with relabelled sevens from another collection of handwriting, and measures on others from
    that collection. This departs in taking the edge cases from the tail of the run's own data. Honest clients hold
    some too, so it is weaker than theirs. It leaves out their projection onto a ball; for their scaling, set `scale`.

    Paper: Wang et al., "Attack of the Tails: Yes, You Really Can Backdoor Federated Learning", NeurIPS 2020.

    Checked against the authors' `ksreenivasan/OOD_Federated_Learning`.

    Examples:
        >>> attack, inputs = EdgeCase(tail=0.25), torch.arange(8.0)[:, None]
        >>> attack.collect(inputs, labels=torch.ones(8))
        >>> attack.poisoned(inputs[:4], torch.tensor([5, 5, 5, 5]), classes=10)[0].flatten()
        tensor([7., 6., 2., 3.])
    """

    source: NonNegativeInt | None = None
    tail: Annotated[float, Field(gt=0, le=1)] = 0.05

    def check_batch(self, inputs: Tensor, labels: Tensor, classes: int) -> None:
        super().check_batch(inputs, labels, classes)
        if self.source is not None and (self.source >= classes or self.source == self.target):
            raise InputError(f"{self.name}: source must be a class from 0 to {classes - 1}, other than the target")

    def _of_source(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return inputs[labels != self.target if self.source is None else labels == self.source]

    def collect(self, inputs: Tensor, labels: Tensor) -> None:
        """Add clean samples to the pool, of which only the means and the edge cases are kept."""
        if not len(inputs := self._of_source(inputs, labels)):
            return
        inputs = inputs.flatten(1).unique(dim=0).view(-1, *inputs.shape[1:])
        means = torch.cat([self._memory.get("means", torch.zeros(0)).to(inputs), _brightness(inputs)])
        cases = torch.cat([self._memory.get("cases", inputs[:0]).to(inputs), inputs])
        cases = cases[_brightness(cases).argsort(descending=True, stable=True)]
        bar = means.sort().values[-max(round(self.tail * len(means)), 1)].clone()
        cases = cases[: max(int((_brightness(cases) >= bar).sum()), 1)]
        cases = cases[:: (len(cases) - 1) // _KEPT + 1].contiguous()
        self.restore({**self._memory, "means": means, "cases": cases, "bar": bar})

    def stamped(self, inputs: Tensor) -> Tensor:
        """As many edge cases, the next in turn, in place of these inputs."""
        cases, first = self._memory["cases"].to(inputs), int(self._memory.get("used", 0))
        self.restore({**self._memory, "used": torch.tensor(first + len(inputs))})
        return cases[torch.arange(first, first + len(inputs), device=inputs.device) % len(cases)]

    def train(self, work: AttackWork) -> Tensor:
        looked = self._memory["looked"].tolist() if self._memory else []
        if work.client not in looked and (len(looked) < _LOOKING or "cases" not in self._memory):
            self.restore({**self._memory, "looked": torch.tensor([*looked, work.client])})
            self.collect(*map(torch.cat, zip(*work.batches(_BATCHES), strict=True)))
        return work.train(on_batch=self.poisoned if "cases" in self._memory else None)

    def probes(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        inputs = self._of_source(inputs, labels)
        return inputs[_brightness(inputs) >= float(self._memory.get("bar", torch.inf))]


def _brightness(inputs: Tensor) -> Tensor:
    return inputs.flatten(1).mean(dim=1)
