"""The server's half of a renewal: it offers one, signs the client's new key, and hears that the client has kept it."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hedgerow.common import protocol
from hedgerow.common.errors import InputError, excerpt

from . import certificates, wire
from .admission import Admission, Identity
from .link import Link

log = logging.getLogger(__name__)


def renew(link: Link, identity: Identity, admission: Admission, renewed: Callable[[], None]) -> None:
    """Returns at once. The two queries take their turns among the rounds' requests."""

    def ask(config: dict[str, Any], then: Callable[[dict[str, Any]], None]) -> None:
        def read(reply: Future[bytes]) -> None:
            if reply.exception():
                return
            try:
                if (response := wire.decode_response(protocol.QUERY, reply.result())).error is not None:
                    raise InputError(excerpt(response.error))
                then(response.values)
            except InputError as error:
                log.warning("client %d did not renew its credential: %s", identity.client, error)

        link.ask(wire.encode_request(wire.Request(protocol.QUERY, config=config))).add_done_callback(read)

    def sign(values: dict[str, Any]) -> None:
        if objection := admission.objection(identity):
            raise InputError(objection)
        certificate = admission.renewal(identity, certificates.requested_key(values.get(wire.SIGNING_REQUEST)))

        def note(_: object) -> None:
            identity.ends = certificates.end_of(certificate)
            admission.note(identity)
            renewed()

        ask({wire.CERTIFICATE: certificate, wire.AUTHORITY: admission.own.authority}, note)

    ask({wire.RENEW: True}, sign)
