"""What any attack's spec may add: when it attacks and answers, that it sees less than it may, and a false size."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import Field

from hedgerow.common.errors import InputError
from hedgerow.common.spec import Component

# No Python name has a hyphen, so a key with this prefix is never a parameter of the attack itself.
PREFIX = "attack-"
Round = Annotated[int, Field(ge=1, le=10**7)]


class Terms(Component):
    """Attack from round `from` to round `until`, both included: for `on` rounds, then not for `off`, and so on."""

    from_: Round = 1
    until: Round | None = None
    on: Round | None = None
    off: Round | None = None
    knowledge: Literal["colluding"] | None = None
    claims: Annotated[float, Field(gt=0, le=10**6)] = 1.0
    """The attackers report this many times their number of samples."""
    late: Annotated[int, Field(ge=0, le=10**7)] = 0
    """The attackers keep each update back for this many rounds. Otherwise they answer first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.until is not None and self.until < self.from_:
            raise InputError(f"{self.name}: until={self.until} is before from={self.from_}, so it would never attack")
        if (self.on is None) != (self.off is None):
            raise InputError(f"{self.name}: on and off go together, as in on=10,off=40")

    def include(self, round_number: int) -> bool:
        if not self.from_ <= round_number <= (self.until or round_number):
            return False
        return not (self.on and self.off) or (round_number - self.from_) % (self.on + self.off) < self.on


Terms.name = "the attack's terms"
_ATTRIBUTES = {attribute.rstrip("_"): attribute for attribute in Terms.parameters()}


def split_terms(given: Mapping[str, str], own: Collection[str]) -> tuple[Terms, dict[str, str]]:
    """The terms among a spec's parameters, and the rest. A name that the attack has for itself stays the attack's."""
    terms, rest = {}, {}
    for key, value in given.items():
        attribute = _ATTRIBUTES.get(key.removeprefix(PREFIX))
        if attribute is None or key in own:
            rest[key] = value
        elif attribute in terms:
            raise InputError(f"the attack sets {key.removeprefix(PREFIX)} twice")
        else:
            terms[attribute] = value
    return Terms(**terms), rest
