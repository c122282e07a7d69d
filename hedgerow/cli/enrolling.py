"""`hedgerow enroll` for the operator, and `hedgerow request` for a site that makes its own key."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.common.errors import InputError, listing

from .deployment import MAX_CLIENTS

_SHORTEST_DAYS, _LONGEST_DAYS = 0.0001, 3650


def enroll(
    directory: Annotated[Path, Argument(metavar="[DIR]", help="Where the credentials live.")] = Path("credentials"),
    clients: Annotated[
        int | None, Option(min=1, max=MAX_CLIENTS, metavar="N", help="Enrol clients 0 to N - 1.")
    ] = None,
    add: Annotated[
        list[int] | None, Option(min=0, max=MAX_CLIENTS - 1, metavar="ID", help="Issue or replace a credential.")
    ] = None,
    revoke: Annotated[list[int] | None, Option(metavar="ID", help="End a credential, in a running server too.")] = None,
    request: Annotated[
        Path | None, Option(metavar="FILE", help="With --add: sign the key that the site made with `hedgerow request`.")
    ] = None,
    days: Annotated[
        float | None, Option(metavar="N", help="How long clients' credentials last from now on; at first 365.")
    ] = None,
    renew_server: Annotated[
        bool, Option("--renew-server", help="Extend the server's and the authority's certificates.")
    ] = False,
) -> None:
    """Write the server's certificate and a credential for each client.

    With no options it enrols 20 clients in a new DIR, and lists those of an existing one. --clients leaves alone any
    client that is enrolled or revoked already. A connected client renews its own credential halfway through its life.
    """
    from hedgerow.engines.grpc import certificates, enrolment, site_key
    from hedgerow.engines.grpc.credentials import CREDENTIAL, ROSTER

    if days is not None and not _SHORTEST_DAYS <= days <= _LONGEST_DAYS:
        raise InputError(f"--days must be between {_SHORTEST_DAYS:g} and {_LONGEST_DAYS}")
    key = request and site_key.read_request(request)
    if renew_server:
        enrolment.renew_server(directory)
        print("A running server takes its new certificate when it is restarted with --resume.")
    if not (clients or add or revoke or key or (directory / "server" / ROSTER).exists()):
        clients = 20
    roster = enrolment.enroll(directory, clients or 0, add or (), revoke or (), days=days, site_key=key)
    print(f"Enrolled: {listing(client for client, serial in roster.items() if serial) or 'nobody'}")
    if revoked := listing(client for client, serial in roster.items() if not serial):
        print(f"Revoked: {revoked}")
    authority = _print_ends(directory / "server")
    if key and add:
        print(f"Send the site {enrolment.client_folder(directory, add[0]) / enrolment.CERTIFICATE}; it is no secret.")
        print(f"Compare with the site, by another route:\n  its key:       {certificates.fingerprint(key)}")
        print(f"  the authority: {authority}")
    else:
        print(f"The server needs {directory / 'server'}; client N needs {directory / 'client-N' / CREDENTIAL} alone.")


def _print_ends(folder: Path) -> str | None:
    """Returns the authority's fingerprint."""
    from hedgerow.engines.grpc import certificates
    from hedgerow.engines.grpc.credentials import CREDENTIAL, Credential, Register, read_renewals

    register, date = Register.read(folder), certificates.date
    ends = register.ends(read_renewals(folder))
    if expired := listing(client for client, end in ends.items() if end < time.time()):
        print(f"Expired, unless a server with another copy of {folder} has renewed them: {expired}")
    if coming := [(end, client) for client, end in ends.items() if end >= time.time()]:
        end, client = min(coming)
        print(f"Credentials last {register.days:g} days, and the first to end is client {client}'s, on {date(end)}.")
    if endless := listing(client for client, serial in register.clients.items() if serial and client not in ends):
        print(f"Issued with no end, until --add replaces them: {endless}")
    if not (folder / CREDENTIAL).exists():
        return None
    own = Credential.read(folder, "server")
    print(f"The server's ends on {date(own.ends)}, and the authority's on {date(certificates.end_of(own.authority))}.")
    return certificates.fingerprint(certificates.certified_key(own.authority))


def request(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where this site keeps its key and its credential.")],
    accept: Annotated[
        Path | None, Option(metavar="FILE", help="The operator's answer, which completes the credential.")
    ] = None,
) -> None:
    """Make this site's key, and a request for the operator to sign. The key never leaves DIR."""
    from hedgerow.engines.grpc import certificates, site_key

    name = shlex.quote(str(folder))
    if accept is None:
        key = site_key.make_request(folder)
        print(f"Send {folder / site_key.REQUEST} to the operator, who runs `hedgerow enroll --add ID --request FILE`.")
        print(f"The key's fingerprint is {certificates.fingerprint(key)}.")
        print(f"When the answer comes, run: hedgerow request {name} --accept certificate.pem")
        return
    own = site_key.accept(folder, accept)
    print(f"This site is client {own.client}, until {certificates.date(own.ends)}.")
    print(f"The authority's fingerprint is {certificates.fingerprint(certificates.certified_key(own.authority))}.")
    print(f"Compare that with the operator's, and then pass --credential {name} to `hedgerow client`.")
