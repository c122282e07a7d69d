"""Finding a backdoor, naming who planted it, and taking it out."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hedgerow.common.errors import InputError, excerpt
from hedgerow.runs.model_file import read_model
from hedgerow.tasks.dataset import Described

from .new_run import require_free, write_run
from .opening import Opened
from .repairing import Probe, best_cut, success
from .results import Finding, Repair, Scan, Share, Trace
from .scanning import lead_from, leads, narrowed
from .subject import Client, Subject
from .tracing import blame

MOST_INPUTS = 1000
_UNSEEN = "A trigger that is no fixed pattern, or that varies as ordinary inputs do, can escape it."
_NO_EVIDENCE = "the run kept no evidence; train with --set evidence=true, or protect(..., evidence=True)"


@torch.no_grad()
def scan(run: Any, trusted: Any, *, model: Any = None) -> Scan:
    """Look for a backdoor as `hedgerow scan` does: for which class, with what trigger, and from whom.

    Args:
        run: A `Run` or its directory; or a protected strategy or its `state()`.
        trusted: A few hundred clean, labelled samples: a table, a picture folder, an NPZ file, a DataFrame, or a
            tuple of inputs and labels. A run prepares them as it did its own. A Flower app's must be prepared already.
        model: For a run, its own model, as `Run.predict` takes it. For a strategy, the module with its trained weights.

    Raises:
        InputError: A file or an argument is wrong, or the model is no classifier of numeric inputs.
    """
    opened = Opened(run, trusted, model)
    subject, findings = opened.subject, []
    if not subject.fitting.inputs.is_floating_point():
        raise InputError("a scan cannot search over token ids; give inputs that the model gets wrong to `trace`")
    for lead in (lead for lead in leads(subject) if lead.alarms):
        target, suspects = subject.classes[lead.target], [subject.clients[row] for row in lead.rows]
        largest = _largest(lead.pattern, opened)
        findings.append(Finding(target, suspects, lead.success, lead.success_without, largest, lead.pattern))
    suspects = [client for client in subject.clients if any(client in own.suspects for own in findings)]
    return Scan([own.target for own in findings], suspects, findings, _limits(subject))


@torch.no_grad()
def trace(run: Any, inputs: Any, trusted: Any, *, model: Any = None) -> Trace:
    """Name the clients behind some wrong answers, as `hedgerow trace` does. Other arguments are those of `scan`.

    Args:
        inputs: Samples that the model gets wrong, in any form that `trusted` may have, with or without labels.

    Raises:
        InputError: A file or an argument is wrong, or the run kept no evidence.
    """
    opened = Opened(run, trusted, model)
    if not (subject := opened.subject).clients:
        raise InputError(_NO_EVIDENCE)
    found = blame(subject, wrong := _wrong(opened, inputs).inputs)
    shares = sorted(map(Share, subject.clients, found.pushes.tolist(), found.scores.tolist()), key=lambda s: -s.score)
    limits = _limits(subject) + ["Fewer than five inputs give weak evidence."] * (len(wrong) < 5)
    return Trace([subject.clients[row] for row in found.rows], len(wrong), found.bar, shares, limits)


@torch.no_grad()
def repair(
    run: Any,
    trusted: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    inputs: Any = None,
    suspects: Collection[Client] = (),
    model: Any = None,
) -> Repair:
    """Take a backdoor out as `hedgerow repair` does. `run` stays as it was. Other arguments are those of `scan`.

    Args:
        out: Where to write the new run. Without it, the result's `state_dict` is all that is made.
        inputs: Samples that the model gets wrong, as `trace` takes them. They show a trigger that a scan may miss.
        suspects: The clients to undo, in place of those that it would find.

    Raises:
        InputError: A file or an argument is wrong.
    """
    opened, directory = Opened(run, trusted, model), None if out is None else Path(out)
    if directory:
        require_free(directory, opened.run)
    subject = opened.subject
    rows, probes = _targets(opened, inputs, _rows_of(subject, suspects))
    cut = best_cut(subject, rows, probes)
    samples, labels = subject.reporting
    before, after = (subject.logits(samples, less, cut.multiple).argmax(dim=1) for less in (None, cut.change))
    rates = [
        max((success(subject, p, less, cut.multiple) for p in probes), default=None) for less in (None, cut.change)
    ]
    limits = _limits(subject) + ["It found no backdoor, so one may remain."] * (not probes)
    result = Repair(
        classes=[subject.classes[place] for place in sorted({int(probe.answers.mode()[0]) for probe in probes})],
        suspects=[subject.clients[row] for row in rows],
        samples=len(labels),
        accuracy_before=float((before == labels).float().mean()),
        accuracy_after=float((after == labels).float().mean()),
        answers_changed=int((before != after).sum()),
        success_before=rates[0],
        success_after=rates[1],
        rarity=cut.rarity,
        multiple=cut.multiple,
        limits=limits + ["A trigger still works on the repaired model; do not rely on it."] * ((rates[1] or 0) > 0.2),
        directory=directory,
        state_dict=_cut_model(opened, cut.change, cut.multiple),
    )
    if directory and opened.run:
        write_run(opened.run, directory, result)
    return result


def _targets(opened: Opened, inputs: Any, given: list[int]) -> tuple[list[int], list[Probe]]:
    """Whom to undo, and the inputs on which to see whether that works."""
    subject, traced, probes, found = opened.subject, [], [], []
    if inputs is not None:
        wrong = _wrong(opened, inputs)
        traced = blame(subject, wrong.inputs).rows if subject.clients else []
        # Ordinary mistakes would be mended at any price.
        probes += [wrong] if traced or given or not subject.clients else []
    if subject.fitting.inputs.is_floating_point():
        found = [narrowed(subject, lead) for lead in leads(subject) if lead.alarms]
        if (known := given or traced) and not any(set(lead.rows) & set(known) for lead in found):
            found += [lead for lead in [lead_from(subject, known)] if lead.alarms]
    elif not (given or probes):
        raise InputError("a scan cannot search over token ids, so the repair needs traceable inputs or suspects")
    probes += [Probe(lead.stamped, torch.tensor([lead.target])) for lead in found]
    return given or sorted({*traced, *(row for lead in found for row in lead.rows)}), probes


def _rows_of(subject: Subject, suspects: Collection[Client]) -> list[int]:
    rows = {str(client): row for row, client in enumerate(subject.clients)}
    for name in set(map(str, suspects)) - rows.keys():
        raise InputError(f"the evidence has no client {excerpt(name, 40)}" if rows else _NO_EVIDENCE)
    return sorted({rows[str(client)] for client in suspects})


def _wrong(opened: Opened, inputs: Any) -> Probe:
    """If labels say that the model is right on all of them, they are the attacker's labels, and are ignored."""
    (samples, labels), labelled, _ = opened.read(inputs, needs_labels=False)
    if len(samples) > MOST_INPUTS:
        raise InputError(f"{len(samples):,} inputs pass the limit of {MOST_INPUTS:,}; ten are enough")
    if samples.shape[1:] != (shape := opened.subject.fitting.inputs.shape[1:]):
        raise InputError(f"the inputs have shape {tuple(samples.shape[1:])}, and the trusted samples {tuple(shape)}")
    if not (logits := opened.subject.logits(samples)).isfinite().all():
        raise InputError("the model's output is not finite on the inputs")
    answers = logits.argmax(dim=1)
    wrong = answers != labels if labelled and (answers != labels).any() else answers >= 0
    return Probe(samples[wrong], answers[wrong])


def _cut_model(opened: Opened, change: dict[str, Tensor], multiple: float) -> dict[str, Tensor]:
    """Tied weights change under each of their names. A run's tensors keep their stored types."""
    own = opened.subject.model.state_dict(keep_vars=True)
    tensors = read_model(opened.run) if opened.run else {key: tensor.detach().clone() for key, tensor in own.items()}
    changes = {id(opened.subject.weights[key]): part for key, part in change.items()}
    for key, tensor in own.items():
        tensors[key] = (tensor - multiple * changes[id(tensor)] if id(tensor) in changes else tensor).to(tensors[key])
    return tensors


def _largest(pattern: Tensor, opened: Opened) -> list[str]:
    features = opened.task.description.features if isinstance(opened.task, Described) else None
    values = pattern.flatten()
    places = [int(p) for p in values.abs().argsort(descending=True)[:5] if values[p].abs() > values.abs().max() / 3]
    names = (features[p] if features else str(list(map(int, np.unravel_index(p, pattern.shape)))) for p in places)
    return [f"{name} {values[place]:+.2f}" for name, place in zip(names, places, strict=True)]


def _limits(subject: Subject) -> list[str]:
    limits = [_UNSEEN]
    if not subject.clients:
        limits.append("The run kept no evidence, so it saw only the model, and can name nobody.")
    elif subject.covered < 1:
        limits.append(f"The evidence reached its limit, and covers only the first {subject.covered:.0%} of the model.")
    if subject.absent:
        absent = excerpt(", ".join(map(str, subject.absent)), 100)
        limits.append(f"The trusted samples have too few of class {absent}, so clients who hold it may look odd.")
    return limits
