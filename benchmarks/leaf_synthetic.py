"""FedAvg on LEAF's synthetic set in plain NumPy, by the steps of LEAF's own script, with its draws and with others.

LEAF seeds each round's draw of clients with the round's number, so all of its runs train the same clients in turn.
"""

import numpy as np

from hedgerow.tasks.leaf import Synthetic

ROUNDS, DRAWN, BATCH, RATE, SEEDS = 100, 10, 5, 0.1, 100
Part = tuple[np.ndarray, np.ndarray]


def accuracy(users: list[Part], seed: int, first_draw: int) -> float:
    """`seed` decides the 60/20/20 split, the first weights and the batches."""
    random = np.random.default_rng(seed)
    orders = [random.permutation(len(y)) for _, y in users]
    limit = np.sqrt(6 / (60 + 5))
    model = np.vstack([random.uniform(-limit, limit, (60, 5)), np.zeros(5)])
    for number in range(ROUNDS):
        models, counts = [], []
        for user in np.random.RandomState(first_draw + number).choice(len(users), DRAWN, replace=False):
            rows = random.permutation(orders[user][: int(0.6 * len(orders[user]))])
            models.append(epoch(model, *(side[rows] for side in users[user])))
            counts.append(len(rows))
        model = np.average(models, axis=0, weights=counts)
    tests = [order[int(0.8 * len(order)) :] for order in orders]
    scores = [np.mean((x[rows] @ model).argmax(axis=1) == y[rows]) for (x, y), rows in zip(users, tests, strict=True)]
    return 100 * np.average(scores, weights=[len(y) for _, y in users])


def epoch(model: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """SGD on the softmax loss of sigmoid outputs."""
    for start in range(0, len(y), BATCH):
        inputs, labels = x[start : start + BATCH], y[start : start + BATCH]
        outputs = 1 / (1 + np.exp(-inputs @ model))
        errors = np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True) - np.eye(5)[labels]
        model = model - RATE * inputs.T @ (errors * outputs * (1 - outputs)) / len(labels)
    return model


if __name__ == "__main__":
    # LEAF lists its users by name, as text.
    records = sorted(Synthetic().read_raw(), key=lambda record: record.user)
    users = [(np.c_[record.x, np.ones(len(record.y))], record.y) for record in records]
    for draws, step in (("LEAF's draws", 0), ("Fresh draws", ROUNDS)):
        runs = np.array([accuracy(users, seed, step * (seed + 1)) for seed in range(SEEDS)])
        print(
            f"{draws}: mean {runs.mean():.1f}, deviation {runs.std(ddof=1):.1f}, {runs.min():.1f} to {runs.max():.1f}"
        )
