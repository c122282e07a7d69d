"""`hedgerow scan`, `trace` and `repair`."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hedgerow.common.errors import InputError
from hedgerow.common.text import printable

from .tables import Model, RunArgument

if TYPE_CHECKING:
    from hedgerow.study.backdoors.results import Repair, Scan, Trace

_FORMS = "a table, a picture folder or an NPZ file"
Trusted = Annotated[str, Option(metavar="DATA", help=f"A few hundred clean, labelled samples: {_FORMS}.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object, for programs.")]


def scan(
    run: RunArgument,
    trusted: Trusted,
    picture: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the triggers that it finds here.")] = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Look for a backdoor: for which class, with what trigger, and from whom."""
    if picture and (picture.suffix.lower() != ".png" or picture.exists()):
        raise InputError("give --picture the name of a new file that ends in .png")
    from hedgerow.study import backdoors
    from hedgerow.study.backdoors.drawing import as_text, write_picture

    found, lines = backdoors.scan(run, trusted, model=model), []
    for own in found.findings:
        lines += [
            f"Class {own.target} seems to have a backdoor. Suspects: {_listed(own.suspects)}.",
            f"A pattern turns {own.success:.0%} of other classes' trusted samples into it, and "
            f"{own.success_without:.0%} once the suspected weights are gone.",
            f"It is strongest at {_listed(own.largest)}.",
            *as_text(own.pattern),
        ]
    if picture and found.findings:
        write_picture(picture, [own.pattern for own in found.findings])
        lines.append(f"The pattern is drawn in {picture}")
    lines.append(
        _way_on(run, trusted, model) if lines else "The scan found no backdoor. That does not prove there is none."
    )
    _show(found, lines, as_json)


def trace(
    run: RunArgument,
    inputs: Annotated[str, Argument(metavar="INPUTS", help=f"About ten samples that the model gets wrong: {_FORMS}.")],
    trusted: Trusted,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Name the clients behind some wrong answers, or nobody if they are ordinary mistakes."""
    from hedgerow.study import backdoors

    found = backdoors.trace(run, inputs, trusted, model=model)
    verdict = f"Suspects: {_listed(found.suspects)}." if found.suspects else "No client stands out."
    lines = [f"{verdict} With {found.inputs} inputs, a suspect needs a score of {found.bar:.1f}.", ""]
    lines.append(f"{'Client':>8} {'Score':>7} {'Push':>7}")
    for own in found.evidence[: len(found.suspects) + 5]:
        lines.append(f"{own.client:>8} {own.score:7.1f} {own.push:7.2f}" + "  suspect" * (own.client in found.suspects))
    lines += [
        "",
        "A push is how far a client raised these answers, in logits. Its score compares that with trusted inputs.",
    ]
    _show(found, lines + [_way_on(run, trusted, model, "--inputs", inputs)] * bool(found.suspects), as_json)


def repair(
    run: RunArgument,
    trusted: Trusted,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the new run. RUN stays as it is.")],
    inputs: Annotated[
        str | None, Option(metavar="DATA", help="Samples that the model gets wrong, if you have some.")
    ] = None,
    suspect: Annotated[
        list[int] | None, Option(metavar="ID", help="Undo this client, not those that it finds.")
    ] = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Write a new run without the backdoor, with no retraining."""
    from hedgerow.study import backdoors

    done = backdoors.repair(run, trusted, out, inputs=inputs, suspects=suspect or (), model=model)
    lines = [f"The {'repaired ' * bool(done.classes)}model is in {out}"]
    if done.classes:
        lines.append(
            f"It worked against class {_listed(done.classes)}. Suspects: {_listed(done.suspects)}. "
            f"The trigger that it tested on fell from {done.success_before:.0%} to {done.success_after:.0%}."
        )
    lines.append(
        f"On {done.samples} trusted samples that it did not fit, accuracy went from {done.accuracy_before:.0%} to "
        f"{done.accuracy_after:.0%}, and {done.answers_changed} answers changed."
    )
    if done.suspects:
        lines.append("A model soon relearns a backdoor, so shut the suspects out first:")
        lines.append("  hedgerow enroll " + " ".join(f"--revoke {client}" for client in done.suspects))
    lines += ["To train on, give the command that started the run a new --out, and add:"]
    _show(done, [*lines, f"  --start-from {shlex.quote(str(out))}"], as_json)


def _way_on(run: Path, trusted: str, model: str | None, *more: str) -> str:
    words = ["hedgerow", "repair", str(run), "--trusted", trusted, *more, *(["--model", model] if model else [])]
    return f"To take it out: {shlex.join(words)} --out NEW"


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "none"


def _show(result: "Scan | Trace | Repair", lines: list[str], as_json: bool) -> None:
    print(json.dumps(result.as_json(), indent=1) if as_json else "\n".join(map(printable, lines + result.limits)))
