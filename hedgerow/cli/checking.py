"""`hedgerow check`, which is `hedgerow client` with its options, but tests the way instead of joining."""

from typing import TYPE_CHECKING

from hedgerow.common.errors import HedgerowError

if TYPE_CHECKING:
    from hedgerow.engines.grpc.checking import Check

HELP = """Test whether this site could join and train. Give it the options of `hedgerow client`.

It tests the credential, any proxy, the address, TLS, admission, versions, the data against the run's schema, and
memory. It sends no data and takes no seat, so it can run beside a client that has joined.
"""


def report(check: "Check") -> None:
    failed = []
    for step, outcome, text in check.findings():
        print(f"{outcome:<8}{step:<12}{text}", flush=True)
        failed += [step] * (outcome == "FAILED")
    if failed:
        raise HedgerowError(f"this site is not ready; see {' and '.join(failed)} above")
    print("This site is ready. Run `hedgerow client` with the same options.")
