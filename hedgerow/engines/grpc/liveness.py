"""How either end tells a slow link from a dead one.

The answer to an HTTP/2 ping queues behind whatever is in transit, so on a thin link it comes too late. gRPC pings only
after it has received nothing for a while, however. So while a request is under way, the end that is not sending says a
few bytes now and then, a beat, and neither end has cause to ping. An idle link costs only gRPC's own pings.
"""

DEAD_SECONDS = 28.0
"""A link that has carried nothing for this long is closed."""

ANNOUNCED_BYTES = 4096
"""A longer message follows a notice."""


def beat_seconds() -> float:
    return DEAD_SECONDS / 10


def is_dead(silent_seconds: float) -> bool:
    """For an end whose own write is stuck, since gRPC does not time a ping that it has been unable to send."""
    return silent_seconds > DEAD_SECONDS - beat_seconds()


def channel_options(*, server: bool) -> list[tuple[str, int]]:
    # The server pings first. A client's ping could cross with a long request, and its answer would queue behind that.
    dead = int(1000 * DEAD_SECONDS)
    quiet = dead * (5 if server else 6) // 7
    return [
        ("grpc.keepalive_time_ms", quiet),
        ("grpc.http2.ping_timeout_ms", dead - quiet),
        ("grpc.http2.max_pings_without_data", 0),
        # Older clients ping every 10 s.
        ("grpc.http2.min_ping_interval_without_data_ms", dead // 6),
        # This sets TCP_USER_TIMEOUT, whose default would cut a connection while a slow reader keeps its window shut.
        ("grpc.keepalive_timeout_ms", 600_000),
        # Measuring the bandwidth takes pings in the middle of a message. A message gets a window of 1 MiB without it.
        ("grpc.http2.bdp_probe", 0),
    ]
