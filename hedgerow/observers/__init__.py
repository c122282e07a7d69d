"""What receives each round's record."""

from .observer import OBSERVERS, Callback, Observer, Record, make_observers
from .prometheus import Prometheus
from .record_writer import RecordWriter
from .tensorboard import TensorBoard
from .webhook import Webhook

__all__ = [
    "OBSERVERS",
    "Callback",
    "Observer",
    "Prometheus",
    "Record",
    "RecordWriter",
    "TensorBoard",
    "Webhook",
    "make_observers",
]
