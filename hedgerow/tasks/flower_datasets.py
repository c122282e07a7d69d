"""Flower Datasets' partitioners as partitions. The library is imported only when a run asks for one."""

import ast
import copy
import hashlib
import inspect
from typing import Any

import numpy as np

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.limits import MAX_SPEC_LENGTH

from .partitions import PARTITIONS, Partition

_LABELS = ("label", "labels", "target", "class", "y", "fine_label", "character")
# Settings are kept in lower case.
_CONSTANTS = {"true": True, "false": False, "none": None}


class FlowerPartition(Partition):
    """Deals with a partitioner of Flower Datasets, which sees each sample's label and nothing else."""

    def partitioner(self, clients: int, seed: int) -> Any:
        """A new one, with no data set yet."""
        raise NotImplementedError

    def deal(self, labels: np.ndarray, clients: int, random: np.random.Generator) -> list[np.ndarray]:
        try:
            shares = _dealt_by(self.partitioner(clients, int(random.integers(2**32))), labels, random)
        except InputError:
            raise
        except ImportError as error:
            raise InputError(f"{error}; Flower Datasets' partitioners need `pip install flwr-datasets`") from error
        except Exception as error:  # Each partitioner has its own ways to fail.
            raise InputError(f"the partitioner fails: {type(error).__name__}: {excerpt(error, 400)}") from error
        if len(shares) != clients:
            raise InputError(f"the partitioner makes {len(shares)} partitions; set clients = {len(shares)}")
        if empty := sum(not len(rows) for rows in shares):
            raise InputError(f"the partitioner leaves {empty} of the {clients} clients with no sample")
        return shares


def _dealt_by(partitioner: Any, labels: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    from datasets import Dataset  # pyright: ignore[reportMissingImports]

    column = getattr(partitioner, "_partition_by", None)
    if column is not None and column.lower() not in _LABELS:
        raise InputError(
            f"a partitioner sees only the column 'label', and not {excerpt(column, 40)!r}; "
            "for clients that the data names, choose partition = natural"
        )
    # The others cut the rows as they come, and count on `FederatedDataset` to have shuffled them.
    rows = np.arange(len(labels)) if column else random.permutation(len(labels))
    partitioner.dataset = Dataset.from_dict({"row": rows, column or "label": labels[rows].tolist()})
    parts = map(partitioner.load_partition, range(partitioner.num_partitions))
    return [np.array(part["row"][:], np.int64) for part in parts]


@PARTITIONS.register("flower")
class Named(FlowerPartition):
    """A partitioner of Flower Datasets, as in flower:DirichletPartitioner(alpha=0.5).

    Unless they are given, `num_partitions` is the number of clients, `partition_by` the label, and `seed` drawn from
    the run's. The call is read and never run, so a server can name nothing else for its clients to import.
    """

    call: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            call = ast.parse(self.call if "(" in self.call else f"{self.call}()", mode="eval").body
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
                raise ValueError
            self.kind = call.func.id.lower()
            self.arguments = {str(key.arg): _literal(key.value) for key in call.keywords}
        except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
            raise InputError(
                f"{excerpt(self.call, 60)!r} is no partitioner; write one as flower:DirichletPartitioner(alpha=0.5)"
            ) from None
        by_class = ("dirichlet", "innerdirichlet", "pathological", "shard", "distribution", "naturalid")
        vars(self)["needs_classes"] = self.kind.removesuffix("partitioner") in by_class

    def partitioner(self, clients: int, seed: int) -> Any:
        from flwr_datasets import partitioner as library  # pyright: ignore[reportMissingImports]

        kinds = {name.lower(): getattr(library, name) for name in library.__all__ if not name.startswith("Vertical")}
        if not (kind := kinds.get(self.kind) or kinds.get(f"{self.kind}partitioner")):
            raise unknown("partitioner", self.kind, kinds)
        usual, takes = {"num_partitions": clients, "partition_by": "label", "seed": seed}, inspect.signature(kind)
        arguments = {key: value for key, value in usual.items() if key in takes.parameters} | self.arguments
        if arguments.get("seed", 0) is None:
            raise InputError("with seed=None each process would deal the samples differently; give it a number")
        return kind(**{key: np.array(v) if key == "distribution_array" else v for key, v in arguments.items()})


def _literal(node: ast.expr) -> Any:
    return _CONSTANTS[node.id.lower()] if isinstance(node, ast.Name) else ast.literal_eval(node)


def spec_of(partitioner: Any) -> str:
    """A partitioner as a setting. One of the user's own classes is known to this process alone."""
    if getattr(partitioner, "_dataset", None) is not None:
        raise InputError("this partitioner has a data set already; give Hedgerow a new one")
    kind, held = type(partitioner), {key.lstrip("_"): value for key, value in vars(partitioner).items()}
    held |= {"alpha": held["initial_alpha"]} if "initial_alpha" in held else {}
    plain = {key: np.asarray(value).tolist() for key, value in held.items() if _is_plain(value)}
    keys = inspect.signature(kind).parameters
    if kind.__module__.startswith("flwr_datasets.") and keys.keys() <= plain.keys():
        spec = f"flower:{kind.__name__}({', '.join(f'{key}={plain[key]!r}' for key in keys)})"
        if len(spec) <= MAX_SPEC_LENGTH:
            return spec

    class Given(FlowerPartition):
        """A partitioner that was given as an object."""

        needs_classes = "partition_by" in held

        def partitioner(self, clients: int, seed: int) -> Any:
            return copy.deepcopy(partitioner)

    # Its values are in its name, so a run is not resumed with other values.
    Given.name = f"{kind.__name__.lower()}-{hashlib.sha256(repr(plain).encode()).hexdigest()[:8]}"
    PARTITIONS[Given.name] = Given
    return Given.name


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | list | tuple | np.ndarray | np.number | None)


def partitions_in(partitioner: Any) -> int | None:
    """How many clients it is for, if it can tell without a data set."""
    held = vars(partitioner)
    return held.get("_num_partitions") or len(held.get("_partition_sizes", ())) or None
