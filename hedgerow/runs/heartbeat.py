"""What a running server says of itself, once a second. This needs no PyTorch."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from hedgerow.common.files import write_atomically
from hedgerow.experiment.sources import FORMAT_VERSION

# Hidden, as the lock is: a directory whose server never got its clients still counts as empty.
HEARTBEAT = ".heartbeat.json"


class Presence(BaseModel):
    """What the transport knows of the clients."""

    connected: list[int] = []
    revoked: list[int] = []
    resting: list[int] = []
    """Left out for a while, after repeated timeouts."""
    awaited: list[int] = []
    reply_seconds: dict[int, float] = {}
    """How long each client's last update took, or the awaited one if it has already taken longer."""
    unready: dict[int, str] = {}
    credentials: str | None = None
    paused: str | None = None
    """Why the roster cannot be read."""
    waiting: bool = False
    """Whether too few are connected to go on."""
    expiring: dict[str, float] = {}
    """The Unix time at which each credential ends, by its holder, for those whose renewal is overdue."""


class Heartbeat(BaseModel):
    format_version: int = FORMAT_VERSION
    time: float
    round: int
    rounds: int
    clients: int
    seconds_per_round: float | None = None
    """By the clock, so with evaluation and checkpoints."""
    presence: Presence | None = None
    """None for clients that live inside the server's process."""
    ending: str | None = None
    """Why the server left, if it had time to say."""

    def write(self, run: Path) -> None:
        write_atomically(run / HEARTBEAT, self.model_dump_json().encode(), durable=False)


def read_heartbeat(run: Path) -> Heartbeat | None:
    """None too for one that a power cut has spoilt."""
    try:
        beat = Heartbeat.model_validate_json((run / HEARTBEAT).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
    return beat if beat.format_version == FORMAT_VERSION else None
