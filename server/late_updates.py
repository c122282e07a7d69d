"""What the server keeps for the clients that rounds have not waited for."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hedgerow.aggregation.parcel import Parcel, updates_of
from hedgerow.aggregation.staleness import Bearing
from hedgerow.aggregation.tolerance import fewest_replies
from hedgerow.aggregation.updates import Updates
from hedgerow.common.errors import InputError
from hedgerow.server.race import Race
from hedgerow.strategies import Rule
from hedgerow.strategies.state import prefixed

_FORMAT = 1
# A rule that keeps a record of each client takes an update that is repeated more often for steering, and rightly so.
_USES_ON_RECORD = 4


class Closed(NamedTuple):
    updates: Updates
    clients: list[int]
    """Those drawn, less any that is still at work and has nothing to stand in for it."""
    record: dict[str, Any]
    after: "LateUpdates"


@dataclass(frozen=True)
class LateUpdates:
    """A slow client's last update stands in for it until its next one comes.

    So its data keeps a say, however seldom it answers. The rule judges a stand-in anew in every round, so an
    attacker gains nothing by it that it could not have by repeating itself on time.
    """

    held: Mapping[int, Parcel] = field(default_factory=dict)
    stand_ins: Mapping[int, Parcel] = field(default_factory=dict)
    """The row of each is its deviation from the centre of its own round."""
    bearings: Mapping[int, Bearing] = field(default_factory=dict)
    """Of each round that is still owed an answer."""
    clock: float = 0.0

    def close_round(self, race: Race) -> Closed:
        race.run(self.held, self.clock)
        number, weights, drawn = race.assignment.round, race.assignment.values.weights, race.assignment.clients
        owed, rows, bearings = race.awaited(), dict(race.counted), dict(self.bearings)
        awaited = {client: owed[client] for client in race.runners if client in owed}
        replaced, most = {*drawn} - awaited.keys(), _most_uses(race.plan.rule)
        stand_ins = {
            client: own for client, own in self.stand_ins.items() if client not in replaced and own.uses < most
        }
        for client, parcel in race.counted.items():
            if parcel.row is not None and (then := bearings.get(parcel.version)):
                stand_ins[client] = replace(parcel, row=parcel.row - then.centre, spread=then.spread, memory=None)
        arrived = [parcel.row for parcel in race.counted.values() if parcel.row is not None]
        if len(arrived) >= fewest_replies(race.plan.rule, race.plan.quorum):
            now = bearings[number] = Bearing.of(torch.stack(arrived))
            for client in race.runners:
                if (own := stand_ins.get(client)) and own.row is not None:
                    rows[client] = replace(rows.get(client, own), row=now.carried(own.row, own.spread))
                    stand_ins[client] = replace(own, uses=own.uses + 1)
        updates = updates_of(rows, weights)
        updates.dropped |= race.absent
        arrivals = {client: parcel.version for client, parcel in sorted(race.counted.items())}
        bearings = {version: bearings[version] for version in bearings.keys() & owed.values()}
        return Closed(
            updates,
            [client for client in drawn if client in rows or client not in awaited],
            {"arrivals": arrivals, "awaited": awaited, **race.notes},
            LateUpdates(race.held, stand_ins, bearings, race.clock),
        )

    def state(self) -> dict[str, Tensor]:
        state = {"clock": _number(self.clock), "format": torch.tensor(_FORMAT)}
        for name, parcels in (("held", self.held), ("stand_in", self.stand_ins)):
            for client, parcel in parcels.items():
                state |= prefixed(f"{name}.{client}.", parcel.state())
        for version, (centre, spread) in self.bearings.items():
            state |= prefixed(f"bearing.{version}.", {"centre": centre, "spread": _number(spread)})
        return state

    @classmethod
    def restored(cls, state: Mapping[str, Tensor], device: torch.device) -> "LateUpdates":
        if int(state["format"]) > _FORMAT:
            raise InputError("the checkpoint's late updates are in a later format than this Hedgerow reads; upgrade it")
        groups: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        for key in (key for key in state if "." in key):
            group, number, name = key.split(".", 2)
            groups[group][int(number)][name] = state[key]
        held, stand_ins = (
            {client: Parcel.restored(own, device) for client, own in groups[name].items()}
            for name in ("held", "stand_in")
        )
        bearings = {v: Bearing(own["centre"].to(device), float(own["spread"])) for v, own in groups["bearing"].items()}
        return cls(held, stand_ins, bearings, float(state["clock"]))


def _most_uses(rule: Rule) -> float:
    return (
        _USES_ON_RECORD
        if any(part.follows_clients and (part.f or not part.needs_f) for part in rule.parts)
        else math.inf
    )


def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)
