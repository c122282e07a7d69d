"""Which releases of Flower each part of Hedgerow works with."""

from importlib.metadata import version

from hedgerow.common.errors import HedgerowError

MESSAGE_API = (1, 21)
# Our server stands on Flower's deprecated gRPC stream and on private names, so it is held to what has been tested.
SERVER = (1, 42)


def installed() -> tuple[int, ...]:
    return tuple(map(int, version("flwr").split(".")[:2]))


def require_message_api() -> None:
    if installed() < MESSAGE_API:
        raise HedgerowError(f"this needs Flower {_spelt(MESSAGE_API)} or newer, but {version('flwr')} is installed")


def require_server() -> None:
    if installed() != SERVER:
        raise HedgerowError(
            f"Hedgerow's own server and engines need Flower {_spelt(SERVER)}, on Python 3.11 or newer, but "
            f"{version('flwr')} is installed; install 'hedgerow[server]'. hedgerow.protect works with this Flower"
        )


def _spelt(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
