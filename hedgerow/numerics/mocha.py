"""Mocha (Smith, Chiang, Sanjabi and Talwalkar, 2017): a linear SVM for each client, tied by learned relationships.

With W the clients' weights and S their relationship matrix (the inverse of the paper's Omega), it minimises

    sum_t sum_i max(0, 1 - y_ti <w_t, x_ti>) + lambda / 2 tr(W^T S^-1 W),    tr(S) = the number of clients.

The dual has alpha in [0, 1] for each sample, v_t = sum_i alpha_ti y_ti x_ti, and W = S V / lambda. Several classes are
one-against-the-rest problems that share S.
"""

from typing import NamedTuple

import numpy as np

# Keeps S invertible when there are more clients than weights.
SMOOTHING = 1e-2


class Objectives(NamedTuple):
    primal: float
    dual: float


class Mocha:
    def __init__(self, inputs: np.ndarray, signs: np.ndarray, counts: np.ndarray, strength: float) -> None:
        """`inputs` is (samples, features) and `signs` (samples, outputs) of +-1, both client by client."""
        self.inputs, self.signs, self.counts, self.strength = inputs, signs, counts, strength
        self.starts = counts.cumsum() - counts
        self.alpha = np.zeros(signs.shape)
        self.sums = np.zeros((len(counts), signs.shape[1], inputs.shape[1]))
        self.relations = np.eye(len(counts))

    @property
    def weights(self) -> np.ndarray:
        return np.tensordot(self.relations, self.sums, 1) / self.strength

    def ascend(self, steps: np.ndarray, random: np.random.Generator) -> None:
        """Client t takes steps[t] steps of coordinate ascent on its own subproblem, and sends v_t's change."""
        # A bound on S by its row sums lets all clients' changes be added safely: the paper's sigma', for each client.
        stiffness = np.abs(self.relations).sum(axis=1) / self.strength
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        shuffled = np.lexsort((random.random(len(owners)), owners))
        local = self.weights
        # The clients are independent, so each step is taken for all at once.
        for step in range(steps.max()):
            busy = np.flatnonzero(steps > step)
            rows = shuffled[self.starts[busy] + step % self.counts[busy]]
            x, y = self.inputs[rows], self.signs[rows]
            slack = 1 - y * np.einsum("tcd,td->tc", local[busy], x)
            curvature = stiffness[busy] * np.einsum("td,td->t", x, x)
            best = (self.alpha[rows] + slack / curvature[:, None]).clip(0, 1)
            change = ((best - self.alpha[rows]) * y)[:, :, None] * x[:, None, :]
            self.alpha[rows] = best
            self.sums[busy] += change
            local[busy] += stiffness[busy, None, None] * change

    def relate(self) -> None:
        """The server's step: the best S for the present weights is proportional to (W W^T)^(1/2)."""
        flat = self.weights.reshape(len(self.counts), -1)
        values, vectors = np.linalg.eigh(flat @ flat.T)
        roots = np.sqrt(values.clip(0) + SMOOTHING)
        self.relations = (vectors * (roots / roots.mean())) @ vectors.T

    def objectives(self) -> Objectives:
        """For the present S. The dual is never above the optimum, so their gap bounds the error."""
        weights = self.weights
        penalty = np.vdot(weights, self.sums) / 2
        pieces = zip(np.split(self.inputs, self.starts[1:]), weights, strict=True)
        scores = np.concatenate([x @ w.T for x, w in pieces])
        return Objectives(float((1 - self.signs * scores).clip(0).sum() + penalty), float(self.alpha.sum() - penalty))
