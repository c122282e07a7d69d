"""`hedgerow client` and `hedgerow budget`."""

import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from hedgerow.common.errors import InputError
from hedgerow.engines.grpc.addresses import DEFAULT_ADDRESS, Address

from .checking import report
from .console import log
from .experiments import Plugins

if TYPE_CHECKING:
    from hedgerow.client.participant import Participant

MAX_CLIENTS = 100_000


def client(
    context: Context,
    server: Annotated[str, Option(metavar="HOST:PORT", help="The server's address.")] = DEFAULT_ADDRESS,
    credential: Annotated[Path | None, Option(metavar="FILE", help="From `hedgerow enroll`; it fixes the id.")] = None,
    client_id: Annotated[
        int | None, Option("--id", min=0, max=MAX_CLIENTS - 1, help="The id, for a server without credentials.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Trust whoever listens at the address, with no TLS.")] = False,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Train on this table, picture folder or NPZ file; it stays here.")
    ] = None,
    dataset: Annotated[str, Option(help="This host's copy of a server's own data set, such as a CSV file.")] = "",
    user: Annotated[str | None, Option(metavar="NAME", help="Be this user of a data set with natural clients.")] = None,
    plugins: Plugins = None,
    model: Annotated[str, Option(metavar="MODULE:FUNCTION", help="A model that the server may ask for.")] = "reference",
    loss: Annotated[str, Option(metavar="MODULE:FUNCTION", help="A loss that the server may ask for.")] = "",
    metrics: Annotated[
        list[str] | None,
        Option("--metric", metavar="MODULE:FUNCTION", help="A metric that it may ask for; repeatable."),
    ] = None,
    attack: Annotated[str, Option(help="For rehearsals: be Byzantine in this way.")] = "none",
    byzantine: Annotated[int | None, Option(min=0, help="Attack only if this client's id is below this.")] = None,
    privacy_clip: Annotated[float, Option(min=0, max=1e12, help="Insist on privacy: the longest update.")] = 0,
    privacy_noise: Annotated[float, Option(min=0, max=1e12, help="The noise, as a multiple of that clip.")] = 0,
    privacy_rounds: Annotated[int, Option(min=0, max=10**7, help="The most updates ever to send; 0 is any.")] = 0,
    device: Annotated[str, Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="CPU threads. The default is one for each core.")
    ] = None,
    patience: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to try to reach the server.")] = 600,
    schema: Annotated[
        Path | None, Option(metavar="FILE", help="Check --data against this schema now, and accept no other.")
    ] = None,
    reveal_scores: Annotated[
        bool, Option("--reveal-scores", help="Under privacy, still send the held-out rows' exact count and scores.")
    ] = False,
) -> None:
    """Join a federation, and train until its run ends."""
    address = Address.parse(server)
    if schema and not data:
        raise InputError("--schema describes this client's data; name that with --data")

    def make_participant(client_id: int) -> "Participant":
        import torch

        from hedgerow.attacks import make_attack
        from hedgerow.client.participant import Participant
        from hedgerow.client.privacy import OwnPrivacy
        from hedgerow.common.devices import choose_device
        from hedgerow.common.user_code import load_plugins
        from hedgerow.experiment.defaults import dataset_spec
        from hedgerow.tasks import DATASETS
        from hedgerow.tasks.on_device import open_data

        if threads:
            torch.set_num_threads(threads)
        load_plugins(plugins or [])
        if spec := dataset_spec(dataset):
            DATASETS.build(spec).fetch()
        behaviour = make_attack(attack)
        if byzantine is not None and client_id >= byzantine:
            behaviour = None
        privacy = OwnPrivacy.of(privacy_clip, privacy_noise, privacy_rounds)
        participant = Participant(
            client_id, choose_device(device), behaviour, data and open_data(data, schema), model, spec, user, privacy
        )
        participant.own_functions = [loss, *(metrics or [])]
        participant.reveals_scores = reveal_scores
        return participant

    if context.command.name == "check":
        from hedgerow.engines.grpc.checking import Check

        return report(Check(address, credential, client_id, insecure, make_participant))

    from hedgerow.engines.grpc import credentials
    from hedgerow.engines.grpc.keeper import Keeper

    keeper = credential and Keeper.open(credential)
    client_id = credentials.client_id(keeper and keeper.credential, client_id, address, insecure)
    # A client can stop anywhere. As a container's first process it needs a handler to do so.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    from hedgerow.engines.grpc.client import take_part

    participant = make_participant(client_id)
    if own_budget := participant.budget:
        log.info(
            "The privacy budget of %s has %d of its %d rounds left.", own_budget.name, own_budget.left(), privacy_rounds
        )
    take_part(participant, address, keeper, patience, insecure)
    print(f"Client {client_id}: the run has finished.")


def budget(
    renew: Annotated[str | None, Option(metavar="NAME", help="Let this budget be spent again.")] = None,
) -> None:
    """Show the privacy that this account's clients have spent, or renew a budget."""
    from hedgerow.common import budget as ledger

    if renew is not None:
        print(f"Renewed {renew}, which had {_spending(ledger.renew(renew))}. Whoever received those still has them.")
        return
    budgets = ledger.read_ledger()
    print(f"The ledger is {ledger.ledger_path()}." + ("" if budgets else " No budget has been spent."))
    for name, spending in sorted(budgets.items()):
        print(f"{name}: {_spending(spending)}")


def _spending(spending: dict[float, int]) -> str:
    sent = " and ".join(f"{count} update{'s' * (count > 1)} at noise {noise:g}" for noise, count in spending.items())
    # A client needs no accountant.
    if not find_spec("opacus"):
        return f"sent {sent}"
    from hedgerow.numerics.privacy import composed_epsilon

    return f"sent {sent}, for epsilon {composed_epsilon(spending.items(), 1e-5):.3g} at delta 1e-05"
