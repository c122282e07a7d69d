"""Limiting the bytes that a server's transfers hold at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BUDGET_BYTES = 2**26
TURN_SECONDS = 1.0
# Thousands of small transfers at once would leave the event loop too far behind to hear their beats.
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 256


class Pacer:
    """Transfers take turns. A slow one goes on when its turn is over, but no longer holds up the others."""

    def __init__(self) -> None:
        self._used = 0
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        share = min(max(size, BUDGET_BYTES // _MOST_AT_ONCE), BUDGET_BYTES // _FEWEST_AT_ONCE)
        async with self._queue:
            while self._used + share > BUDGET_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._used += share

        def release() -> None:
            nonlocal share
            self._used, share = self._used - share, 0
            self._freed.set()

        lapse = asyncio.get_running_loop().call_later(TURN_SECONDS, release)
        try:
            yield
        finally:
            lapse.cancel()
            release()
