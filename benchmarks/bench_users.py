"""A round's cost among few and among very many natural clients, on generated tweets in Sent140's layout. Linux only."""

import csv
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import ms, table

from hedgerow.runs.records import read_summary

USERS = (1000, 600_000)
WORDS, TWEET_WORDS = 1000, 12
# The child reads its own peak, because the one that wait4 gives starts from this process's.
COMMAND_THEN_PEAK = """
import atexit, hedgerow.cli, measuring
atexit.register(lambda: print(measuring.megabytes("VmHWM")))
hedgerow.cli.main()
"""


def write_tweets(path: Path, users: int) -> int:
    """Sent140 has 2.4 tweets for each user."""
    random = np.random.default_rng(0)
    authors = np.repeat(np.arange(users), 2 + (random.random(users) < 0.4))
    path.parent.mkdir(parents=True)
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        for number, author in enumerate(authors):
            words = random.integers(WORDS, size=TWEET_WORDS).tolist()
            polarity = 4 * (sum(words) > WORDS * TWEET_WORDS / 2)
            rows.writerow([polarity, number, "date", "NO_QUERY", f"user{author}", " ".join(map("w{}".format, words))])
    return len(authors)


def peak_megabytes(data: Path, *arguments: str) -> str:
    output = subprocess.check_output(
        [sys.executable, "-c", COMMAND_THEN_PEAK, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | {"HEDGEROW_DATA": str(data)},
        stderr=subprocess.DEVNULL,
    )
    return f"{float(output.split()[-1]):,.0f}"


def user_rows() -> Iterator[list[str]]:
    for users in USERS:
        with TemporaryDirectory() as folder:
            data, run = Path(folder), Path(folder, "run")
            tweets = write_tweets(data / "leaf/sent140/raw/training.csv", users)
            preparing = peak_megabytes(data, "data", "sent140")
            options = "--dataset sent140 --strategy mean --byzantine 0 --device cpu --set evaluate_every=100"
            training = peak_megabytes(data, "run", *options.split(), "--out", str(run))
            yield [f"{users:,}", f"{tweets:,}", ms(read_summary(run)["seconds_per_round"]), training, preparing]


def main(device: str) -> None:
    header = "Users | Tweets | ms a round | Peak MB, with evaluation | Peak MB to prepare"
    table("Bag of words, 100 users a round", header, user_rows())
