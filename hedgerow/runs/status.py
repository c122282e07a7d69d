"""How a run stands, from its directory alone. This needs no PyTorch."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from hedgerow.common.errors import InputError
from hedgerow.common.locking import is_held
from hedgerow.experiment.sources import FORMAT_VERSION

from .heartbeat import Heartbeat, Presence, read_heartbeat
from .kept_checkpoints import kept_rounds
from .provenance import read_events
from .records import CONFIG, checkpoint_round, read_config, read_summary, recent_metrics
from .site_status import site_rows
from .standing import read_standing

LIVE = ("waiting", "running", "unresponsive")
STATES = (*LIVE, "stopped", "dead", "finished", "diverged")
RECENT_ROUNDS = 20
_SILENT_SECONDS = 30
_SCORES = ("accuracy", "loss", "worst_site", "doubted_sites", "reported_by")


def read_status(run: Path, revoked_in: Callable[[Path], list[int] | None] = lambda folder: None) -> dict[str, Any]:
    """`revoked_in` reads a folder of credentials, where a site may have been revoked since the server last looked."""
    held, beat = is_held(run), read_heartbeat(run)
    config = read_config(run) if (run / CONFIG).exists() else None
    beating = beat if held and beat and not beat.ending else None
    if not (sizes := beating or config or beat):
        raise InputError(f"{run} is not a run: it has no {CONFIG}")
    summary = None if beating else read_summary(run)
    state = _state(held, beat, summary)
    recent, scored = recent_metrics(run, RECENT_ROUNDS), recent_metrics(run, 1, holding="loss")
    number = recent[-1]["round"] if recent else 0
    presence = beat.presence if beat else None
    if presence and presence.credentials and (revoked := revoked_in(Path(presence.credentials))) is not None:
        presence = presence.model_copy(update={"revoked": revoked})
    if presence and not beating:
        presence = Presence(revoked=presence.revoked, unready=presence.unready)
    pace = (beat and beat.seconds_per_round) or (median(line["seconds"] for line in recent) if recent else None)
    saved, scores = checkpoint_round(run), scored[0] if scored else {}
    # A server that is not playing goes on from its checkpoint.
    done = beating.round if beating else number if held else saved or 0
    standing = read_standing(run)
    return {
        "format_version": FORMAT_VERSION,
        "state": state,
        "reason": beat.ending if beat and state == "stopped" else presence and presence.paused,
        "silent_seconds": max(time.time() - beat.time, 0) if beat and not summary else None,
        "round": done if beating and state == "waiting" else number,
        "rounds": sizes.rounds,
        "seconds_per_round": pace,
        "seconds_left": 0 if summary else pace and pace * max(sizes.rounds - done, 0),
        "skipped": recent[-1]["skipped"] if recent else None,
        "scored_round": scores.get("scored_round", scores.get("round")),
        "accuracy": None,
        "loss": None,
        **{key: value for key, value in scores.items() if key.startswith(_SCORES + (config.metrics if config else ()))},
        "checkpoint": saved,
        "rollback_to": sorted(kept for kept in {0, saved or 0, *kept_rounds(run)} if kept < number),
        "events": read_events(run),
        "clients": sizes.clients,
        "connected": len({*presence.connected} - {*presence.revoked}) if beating and presence else None,
        "quorum_lost": standing.quorum_lost,
        "score_fell": standing.score_fell,
        "expiring": presence.expiring if presence else {},
        "sites": site_rows(run, sizes.clients, recent, scores, presence, standing.doubted, live=bool(beating)),
    }


def _state(held: bool, beat: Heartbeat | None, summary: dict[str, Any] | None) -> str:
    """The system frees the lock however a process ends, so it tells a dead server from a live one at once."""
    if summary:
        return "diverged" if summary["diverged"] else "finished"
    if not beat or beat.ending:
        return "running" if held else "stopped"
    if not held:
        return "dead"
    if time.time() - beat.time > _SILENT_SECONDS:
        return "unresponsive"
    return "waiting" if beat.presence and (beat.presence.waiting or beat.presence.paused) else "running"
