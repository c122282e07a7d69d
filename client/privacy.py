"""The differential privacy that a client's operator insists on, whatever the server asks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hedgerow.aggregation.privacy import Privacy
from hedgerow.common import protocol
from hedgerow.common.errors import InputError
from hedgerow.experiment.trusted_rows import ClientSettings
from hedgerow.tasks import DATASETS
from hedgerow.tasks.dataset import ClientFile


@dataclass(frozen=True)
class OwnPrivacy:
    clip: float
    noise: float
    rounds: int = 0
    """The most updates ever to send; 0 is no limit."""

    def __post_init__(self) -> None:
        Privacy(clip=self.clip, noise=self.noise)  # It refuses what would give no guarantee.
        if self.rounds < 0:
            raise InputError(f"a privacy budget cannot have {self.rounds} rounds")

    @classmethod
    def of(cls, clip: float, noise: float, rounds: int) -> "OwnPrivacy | None":
        return cls(clip, noise, rounds) if clip or noise or rounds else None

    def imposed_on(self, settings: str) -> str:
        """The server's settings, with the shorter clip and the greater noise."""
        asked = ClientSettings.of(json.loads(settings))
        clip, noise = min(self.clip, asked.privacy_clip or self.clip), max(self.noise, asked.privacy_noise)
        return asked.model_copy(update={"privacy_clip": clip, "privacy_noise": noise}).model_dump_json()


def budget_name(client: int, data: ClientFile | None, dataset: str | None, user: str | None) -> str:
    """A file has one budget, whatever id or credential a federation gives its holder."""
    if data:
        return str(data.path.resolve())
    holder = f"user {user}" if user else f"client {client}"
    path = dataset and getattr(DATASETS.build(dataset), "path", None)
    return f"{holder} of {Path(path).expanduser().resolve()}" if path else holder


def asks_for_noise(config: Mapping[str, Any]) -> bool:
    """Whether the server's settings in this request do."""
    return ClientSettings.of(json.loads(config.get(protocol.SETTINGS, "{}"))).privacy_noise > 0
