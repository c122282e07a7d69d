"""What the owner of a networked client has chosen."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from hedgerow.attacks import Attack
from hedgerow.client.privacy import OwnPrivacy
from hedgerow.models.building import REFERENCE_MODEL
from hedgerow.tasks.dataset import ClientFile


@dataclass
class Owner:
    """The client's role, data and code. No request can change them."""

    client: int
    device: torch.device
    attack: Attack | None = None
    data_file: ClientFile | None = None
    own_model: str = REFERENCE_MODEL
    own_dataset: str | None = None
    """Stands in for the server's, when that names a file or code."""
    user: str | None = None
    """The natural client to be, in place of the one that its id gives."""
    privacy: OwnPrivacy | None = None
    reveals_scores: bool = field(default=False, kw_only=True)
    """Whether it sends the count and the scores of its held-out rows under noise too."""
    own_functions: Collection[str] = field(default=(), kw_only=True)
    """The losses and metrics that a server may ask for."""
