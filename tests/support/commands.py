"""Starting real processes, watching them, and ending them."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import safetensors.torch

from hedgerow.runs.records import read_metrics, read_summary

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def records(run):
    return list(read_metrics(Path(run)))


def summary(run):
    return read_summary(Path(run))


def rounds_done(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def model_gap(first, second):
    a, b = (safetensors.torch.load_file(Path(run, "model.safetensors")) for run in (first, second))
    assert a.keys() == b.keys()
    return max((a[key] - b[key]).abs().max().item() for key in a)


class Command(subprocess.Popen):
    def __init__(self, arguments, log, **options):
        self.log = log
        with log.open("wb") as file:
            super().__init__(list(map(str, arguments)), stdout=file, stderr=subprocess.STDOUT, **options)

    @property
    def output(self):
        return self.log.read_text()

    def ends_with(self, status, seconds=240):
        assert self.wait(seconds) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


class Commands:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *arguments, **options):
        self.started.append(Command(arguments, self.folder / f".log{len(self.started)}", **options))
        return self.started[-1]

    def hedgerow(self, line, **options):
        return self.start(BIN / "hedgerow", *line.split(), **options)

    def end_all(self):
        for command in self.started:
            if command.poll() is None:
                for process in [*psutil.Process(command.pid).children(recursive=True), command]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                command.wait()
