"""Which settings belong to a defence, and may therefore differ between the rows of one table."""

from hedgerow.common.spec import links_of
from hedgerow.experiment.config import settings_with
from hedgerow.experiment.groups import Group

# With another of these it is another experiment, and the scores cannot be compared.
_SHARED = ("model", "algorithm", "rounds", "clients_per_round", "start_from", "same_f")
_SHARED += ("privacy_clip", "privacy_noise", "privacy_delta")

TUNABLE = [
    key for group in (Group.DEFENCE, Group.TRAINING, Group.SERVER) for key in settings_with(group) if key not in _SHARED
]
OWN = [*TUNABLE, "plugins"]


def without_parameters(chain: str) -> str:
    """`momentum+krum` for `momentum:beta=0.5+krum:f=3`."""
    return "+".join(link.partition(":")[0].strip() for link in links_of(chain))
