"""Four uneven devices with picture folders, as real processes, with no options but the number of rounds.

    python benchmarks/bench_pictures.py [--dataset mnist] [--pretrained] [--rounds 10]

The devices hold 150, 300, 600 and 1,200 pictures, of five of the ten classes each. The score is on 1,000 test pictures.
--pretrained trains only the head of timm's ResNet-18, and needs `pip install timm`.
"""

import argparse
import json
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
from bench_sites import hedgerow
from PIL import Image
from torch import nn

from hedgerow.tasks import DATASETS, Samples

HOLDINGS = {150: (0, 1, 2, 3, 4), 300: (3, 4, 5, 6, 7), 600: (5, 6, 7, 8, 9), 1200: (0, 1, 2, 8, 9)}
TESTED = 1000


def pretrained() -> nn.Module:
    import timm  # pyright: ignore[reportMissingImports]

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).requires_grad_(False)
    model.get_classifier().requires_grad_(True)
    return model


def save(samples: Samples, rows: np.ndarray, folder: Path) -> None:
    for row in rows:
        pixels, path = samples.inputs[row].numpy(), folder / str(int(samples.labels[row])) / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels).save(path)


def deal(name: str, folder: Path) -> None:
    dataset = DATASETS.build(name)
    train = dataset.load("train")
    for device, (count, classes) in enumerate(HOLDINGS.items()):
        rows = np.flatnonzero(np.isin(train.labels, classes))
        save(train, rows[rows % len(HOLDINGS) == device][:count], folder / f"device-{device}")
    save(dataset.load("test"), np.arange(TESTED), folder / "new")


def measure(folder: Path, model: str, rounds: int | None) -> tuple[float, float, float]:
    """The accuracy on the test pictures, the one that the run reports, and how often the ONNX file agrees."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    hedgerow(folder, "schema device-0 --classes 0,1,2,3,4,5,6,7,8,9 --out schema.json")
    server = f"server --address {address} --schema schema.json --clients 4 --out run --set model={model}"
    clients = [f"client --server {address} --threads 1 --id {k} --data device-{k} --model {model}" for k in range(4)]
    hedgerow(folder, server + f" --rounds {rounds}" * bool(rounds), *clients)
    hedgerow(folder, f"predict run new --model {model} --out new.csv")
    found = pandas.read_csv(folder / "new.csv", dtype=str)
    accuracy = (found["file"].str.partition("/")[0] == found["prediction"]).mean()
    hedgerow(folder, f"export run --model {model} --out model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pictures = (np.asarray(Image.open(folder / "new" / name).convert("RGB"))[None] for name in found["file"])
    agreement = (found["prediction"] == [np.ravel(session.run(None, {"pictures": p})[0])[0] for p in pictures]).mean()
    return accuracy, json.loads((folder / "run/summary.json").read_text())["accuracy"], agreement


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=["cifar10", "mnist"], default="cifar10")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    with tempfile.TemporaryDirectory() as scratch:
        deal(options.dataset, Path(scratch))
        scores = measure(
            Path(scratch), "bench_pictures:pretrained" if options.pretrained else "reference", options.rounds
        )
    print("Accuracy {:.1%}; the run reports {:.1%}; onnxruntime agrees on {:.1%}".format(*scores))
