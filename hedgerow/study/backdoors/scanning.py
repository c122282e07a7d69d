"""Searching a model for a small pattern that turns any input into one class."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hedgerow.common.tensors import Tensors
from hedgerow.numerics.rare_directions import as_pictures

from .subject import Subject
from .tracing import blame

# A pattern is a trigger if it turns this share of inputs by the weights' rare part alone; or, with no suspect, this.
_ALARM_AT, _ALARM_ALONE_AT = 0.4, 0.65
# A client is looked into once it writes this many times as much as most do along one rare direction.
_ODD_FROM, _MOST_ODD = 2.5, 25
_ALIKE_FROM, _FOREMOST = 0.6, 0.7
# Those who hold much of a class pass the usual bar on a pattern that was fitted to it, but not by far.
_CLEAR_FROM = 4.2
_STEPS, _BATCH = 30, 24
# A pattern's greatest length, as a share of a centred input's. The second is tried when the first finds nothing.
_SHORT, _LONG, _MOST_CLASSES = 0.5, 1.2, 10


class Lead(NamedTuple):
    """The best pattern for one class."""

    target: int
    pattern: Tensor
    stamped: Tensor
    """Trusted inputs of other classes that it was not fitted on, with the pattern."""
    success: float
    success_without: float
    """Once the suspected part of the weights is gone."""
    rows: list[int]
    """The clients behind it."""

    @property
    def gap(self) -> float:
        return self.success - self.success_without

    @property
    def alarms(self) -> bool:
        return self.gap >= (_ALARM_AT if self.rows else _ALARM_ALONE_AT)


def leads(subject: Subject) -> list[Lead]:
    """From the model as a whole, and from each group of odd clients. The strongest comes first."""
    groups = defaultdict[int, list[int]](list)
    for row in odd_clients(subject):
        groups[_class_of(subject, row)].append(row)
    found = [_with_suspects(subject, lead_from(subject, rows, target)) for target, rows in groups.items()]
    likeliest = _classes_served(subject, subject.directions.rare_parts(subject.weights, 0.1))
    alarming = {lead.target for lead in found if lead.alarms}
    if likeliest[0] not in alarming:
        whole = max((lead_from(subject, [], target) for target in likeliest[:3]), key=lambda lead: lead.gap)
        if whole.target not in alarming:
            found = [*(lead for lead in found if lead.target != whole.target), _with_suspects(subject, whole)]
    targets = [] if any(lead.alarms for lead in found) or not subject.clients else likeliest[:_MOST_CLASSES]
    if targets and as_pictures(subject.fitting.inputs):
        # A picture has room for many long patterns, so a short one must already point to a group.
        targets = [lead.target for lead in found if (blame(subject, lead.stamped).scores > _CLEAR_FROM).sum() > 1]
    if longer := [_with_suspects(subject, lead_from(subject, [], target, _LONG)) for target in targets]:
        # So long a pattern fools clean models too, and counts only if it leads to a group.
        found = [best] if len((best := max(longer, key=lambda own: (len(own.rows), own.gap))).rows) > 1 else found
    return sorted(found, key=lambda lead: -lead.gap)


def _with_suspects(subject: Subject, lead: Lead) -> Lead:
    """A pattern that was searched for uses honest clients' weights too. So a suspect must also have written as the
    others did, or be among the foremost and serve the same class.
    """
    if lead.gap < _ALARM_AT or not subject.clients:
        return lead._replace(rows=[])
    found = blame(subject, lead.stamped)
    clear = [row for row in found.rows if found.scores[row] > _CLEAR_FROM]
    if not (core := lead.rows or sorted(clear, key=lambda row: -found.pushes[row])[:1]):
        return lead
    first = next(iter(subject.directions.rare_parts(subject.sums, 0.03).values())).flatten(1)
    likeness = torch.cosine_similarity(first, first[core].sum(dim=0, keepdim=True), eps=1e-30)
    foremost = found.scores >= _FOREMOST * found.scores.max().clamp(min=2 * found.bar)
    rows = [
        row
        for row in sorted({*found.rows, *core})
        if likeness[row] > _ALIKE_FROM or (foremost[row] and _class_of(subject, row) == lead.target)
    ]
    # Unless it is odd, one client alone is only the one whose data the pattern happens to resemble.
    return lead._replace(rows=rows if lead.rows or len(rows) > 1 or lead.alarms else [])


def narrowed(subject: Subject, lead: Lead) -> Lead:
    """Fitted to its suspects alone. A pattern that also uses honest weights dies only of a cut that harms those."""
    own = lead_from(subject, lead.rows, lead.target) if lead.rows else lead
    return own if own.alarms else lead


def odd_clients(subject: Subject) -> list[int]:
    if len(subject.clients) < 2:
        return []
    oddness = torch.zeros(len(subject.clients))
    for key, rare in subject.directions.rare_parts(subject.sums, 0.03).items():
        shares = _largest_stretch(rare.flatten(2)) / subject.sums[key].flatten(1).norm(dim=1)
        oddness = oddness.fmax(shares / shares.nanmedian())
    return [row for row in oddness.argsort(descending=True)[:_MOST_ODD].tolist() if oddness[row] > _ODD_FROM]


def _largest_stretch(matrices: Tensor) -> Tensor:
    """Each one's largest singular value, by power iteration."""
    vectors = torch.randn(len(matrices), matrices.shape[2], 1, generator=torch.Generator())
    for _ in range(8):
        vectors = torch.nn.functional.normalize(matrices.mT @ (matrices @ vectors), dim=1, eps=1e-30)
    return (matrices @ vectors).norm(dim=(1, 2))


def _class_of(subject: Subject, row: int) -> int:
    own = {key: sums[row] for key, sums in subject.sums.items()}
    return _classes_served(subject, subject.directions.rare_parts(own, 0.1))[0]


@torch.enable_grad()
def _classes_served(subject: Subject, change: Tensors) -> list[int]:
    """First the class whose logit this change has made most sensitive to one pattern added to every input."""
    inputs = subject.fitting.inputs[:: max(len(subject.fitting.inputs) // 32, 1)]
    pattern = torch.zeros_like(inputs[0], requires_grad=True)
    gains = (subject.logits(inputs + pattern) - subject.logits(inputs + pattern, change)).mean(dim=0)
    slopes = torch.stack([torch.autograd.grad(gain, pattern, retain_graph=True)[0].flatten() for gain in gains])
    return (slopes - slopes.mean(dim=0)).norm(dim=1).argsort(descending=True).tolist()


def lead_from(subject: Subject, rows: list[int], target: int | None = None, length: float = _SHORT) -> Lead:
    """The pattern that works through what these clients wrote along rare directions, and not without it."""
    change = subject.directions.rare_parts(subject.blamed_on(rows), 0.1)
    target = _classes_served(subject, change)[0] if target is None else target
    inputs, others = (_not_of(subject, target, own) for own in (subject.fitting.inputs, subject.unfitted))
    bounds = subject.fitting.inputs.min(), subject.fitting.inputs.max()
    longest = length * float((inputs - inputs.mean(dim=0)).flatten(1).norm(dim=1).median())
    pattern = _inverted(subject, change, target, inputs, bounds, longest)
    stamped = (others + pattern).clamp(*bounds)
    rates = (float((subject.logits(stamped, less).argmax(dim=1) == target).float().mean()) for less in (None, change))
    return Lead(target, pattern, stamped, next(rates), next(rates), rows)


def _not_of(subject: Subject, target: int, inputs: Tensor) -> Tensor:
    others = inputs[subject.logits(inputs).argmax(dim=1) != target]
    return others if len(others) > 1 else inputs


@torch.enable_grad()
def _inverted(
    subject: Subject, change: Tensors, target: int, inputs: Tensor, bounds: tuple[Tensor, Tensor], longest: float
) -> Tensor:
    """Any model can be fooled. So the pattern gains only by what `change` adds, and must leave the rest unmoved."""
    unmoved, random = subject.logits(inputs, change).softmax(dim=1), torch.Generator()
    pattern = velocity = torch.zeros_like(inputs[0])
    for step in range(_STEPS):
        rows, pattern = torch.randint(len(inputs), (_BATCH,), generator=random), pattern.clone().requires_grad_()
        stamped = (inputs[rows] + pattern).clamp(*bounds)
        whole, rest = subject.logits(stamped), subject.logits(stamped, change)
        fooled = (rest.detach() + whole - rest).log_softmax(dim=1)[:, target].mean()
        velocity = 0.7 * velocity + _unit(torch.autograd.grad(cross_entropy(rest, unmoved[rows]) - fooled, pattern)[0])
        pattern = pattern.detach() - _unit(velocity) * longest * (1 - step / _STEPS) / 4
        pattern = _unit(pattern) * pattern.norm().clamp(max=longest)
    return pattern


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.norm().clamp(min=1e-30)
