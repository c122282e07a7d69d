"""Slows a rehearsal down, so that there is time to watch it: hedgerow server --plugin pause.py --set observers=pause"""

import time

from hedgerow.observers import OBSERVERS, Observer, Record


@OBSERVERS.register("pause")
class Pause(Observer):
    seconds: float = 0.25

    def on_round(self, record: Record) -> None:
        time.sleep(self.seconds)
