"""Which samples a client trains on at each step."""

import numpy as np

from hedgerow.common.randomness import Purpose, stream


class Shard:
    """A client's rows, reshuffled for each pass, with the short last batch kept. A batch depends on its step alone."""

    def __init__(self, client: int, rows: np.ndarray, batch_size: int, seed: int, smallest_batch: int = 1) -> None:
        self.client, self.rows, self.batch_size, self.seed = client, rows, batch_size, seed
        self.batches_per_pass = max((len(rows) - smallest_batch) // batch_size + 1, 1)
        self._pass, self._shuffled = -1, rows

    def batch(self, step: int) -> np.ndarray:
        number, position = divmod(step, self.batches_per_pass)
        if number != self._pass:
            self._pass = number
            self._shuffled = stream(self.seed, Purpose.SHUFFLE, self.client, number).permutation(self.rows)
        return self._shuffled[position * self.batch_size : (position + 1) * self.batch_size]
