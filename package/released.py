"""The spellings of earlier releases, which keep working. Nothing else in Hedgerow uses or mentions them."""

import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module path, and the module that it is now.
MODULES = {
    "client.batching": "training.batching",
    "client.dense": "training.dense",
    "client.descent": "training.descent",
    "client.dropout": "training.dropout",
    "client.mocha": "numerics.mocha",
    "client.rehearsal": "flower.rehearsal",
    "client.shard": "training.shard",
    "common.flower_arrays": "flower.arrays",
    "engines.addresses": "engines.grpc.addresses",
    "engines.client_process": "engines.grpc.client_process",
    "engines.credentials": "engines.grpc.credentials",
    "engines.enrolment": "engines.grpc.enrolment",
    "engines.link": "engines.grpc.link",
    "engines.mocha": "algorithms.mocha",
    "engines.personal": "evaluation.personal",
    "engines.pipelines": "algorithms.pooled",
    "engines.processes": "engines.grpc.processes",
    "engines.serving": "engines.grpc.serving",
    "engines.stream_client": "engines.grpc.client",
    "engines.stream_grid": "engines.grpc.grid",
    "engines.stream_server": "engines.grpc.server",
    "engines.wire": "engines.grpc.wire",
    "experiment.eavesdropping": "attacks.adversary",
    "server.examiner": "evaluation.evaluator",
    "server.roll_call": "server.client_ids",
    "server.root_data": "server.trusted_data",
    "server.tally": "server.statistics",
    "strategies.columns": "numerics.columns",
    "strategies.geometry": "numerics.geometry",
    "strategies.kernels": "numerics.kernels",
    "strategies.messages": "flower.messages",
    "strategies.named": "flower.named",
    "strategies.order_statistics": "numerics.order_statistics",
    "strategies.recommended": "strategies.five_debts",
    "strategies.running_median": "numerics.running_median",
    "strategies.screening": "flower.screening",
    "strategies.step": "aggregation.step",
    "strategies.strategy": "flower.strategy",
    "strategies.structure": "flower.structure",
    "strategies.updates": "aggregation.updates",
    "tasks.own.table_file": "tasks.tables.file",
}

# For a module, by its path today: each name that it has lost, and where that name is now.
NAMES: dict[str, dict[str, str]] = {
    "algorithms.mocha": {"MochaLoop": "server.loop:RoundLoop"},
    "algorithms.pooled": dict.fromkeys(["LocalLoop", "PooledLoop", "ReptileLoop"], "server.loop:RoundLoop"),
    "attacks.adversary": {"observe": "released:observe", "steer": "released:steer"},
    "evaluation.evaluator": {
        "Examiner": "evaluation.evaluator:Evaluator",
        "UserExaminer": "evaluation.evaluator:UserEvaluator",
    },
    "evaluation.personal": {
        "LocalExaminer": "evaluation.personal:LocalEvaluator",
        "PersonalExaminer": "evaluation.personal:PersonalEvaluator",
        "ReptileExaminer": "evaluation.personal:ReptileEvaluator",
    },
    "experiment.config": {},
    "experiment.defaults": {"PIPELINES": "released:PIPELINES"},
    "experiment.plan": {name: f"server.planning:{name}" for name in ("MAX_NETWORK_CLIENTS", "make_plan")},
    "server.client_ids": {"RollCallGrid": "server.client_ids:ClientIdGrid"},
    "server.wiretap": {"PIECE_BYTES": "server.pieces:PIECE_BYTES"},
    "server.trusted_data": {"RootTrainer": "server.trusted_data:TrustedData"},
    "strategies.five_debts": {"Recommended": "strategies.five_debts:FiveDebts"},
    "strategies.momentum": {"momentum_of": "released:momentum_of"},
    "server.statistics": {"Tally": "server.statistics:RunStatistics"},
    "study.results": {name: f"study.grouping:{name}" for name in ("blocks", "distinguishing")},
    "tasks.own.table": {"MAX_CATEGORIES": "tasks.tables.inference:MAX_CATEGORIES"},
}

PIPELINES = ("reptile", "mocha", "local", "pooled")

_PREFIX = "hedgerow."
_PARENTS = {path.partition(".")[0] for path in MODULES}


def observe(plan: Any, attack: Any, seen: Any, clients: Collection[int]) -> Any:
    return attack.observe(*plan.adversary.view(1, clients, seen.ids, seen.matrix.to(plan.device), plan.rule))


def steer(plan: Any, updates: Any) -> None:
    plan.adversary.disguise(1, updates.ids, updates.matrix, plan.rule)


def momentum_of(rule: Any) -> Any:
    momentum = import_module(_PREFIX + "strategies.momentum").Momentum
    return first if rule and isinstance(first := rule.parts[0], momentum) else None


def _restore_methods(config: Any) -> None:
    """The settings used to answer these for their algorithm."""

    def algorithm(settings: Any) -> Any:
        return import_module(_PREFIX + "algorithms").make_algorithm(settings.algorithm)

    config.Training.sends_gradients = property(lambda self: algorithm(self).sends_gradients)
    config.Training.batch_for = lambda self, samples: algorithm(self).batch_size(self, samples)
    config.Training.samples_trained = lambda self, *work: algorithm(self).samples_trained(self, *work)
    config.Config.server_step = lambda self, round_number: algorithm(self).server_rate(self, round_number)


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        # The same object under both paths, so that setting a constant through the old one still has its effect.
        sys.modules[module.__name__] = import_module(_PREFIX + MODULES[module.__name__.removeprefix(_PREFIX)])


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIX):
            return None
        name = fullname.removeprefix(_PREFIX)
        if name in MODULES:
            return ModuleSpec(fullname, _Alias())
        if name not in NAMES and name not in _PARENTS:
            return None
        # Later finders only: importing the package afresh installs a second one, and each would ask the other.
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec and spec.loader:
            _serve_lost_names(spec.loader, NAMES.get(name, {}))
        return spec


def _serve_lost_names(loader: Loader, lost: dict[str, str]) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        execute(module)
        if module.__name__ == _PREFIX + "experiment.config":
            _restore_methods(module)
        own = vars(module).get("__getattr__")

        def look_up(name: str) -> Any:
            if f"{module.__name__}.{name}".removeprefix(_PREFIX) in MODULES:
                return import_module(f"{module.__name__}.{name}")
            if name in lost:
                home, _, attribute = lost[name].partition(":")
                return getattr(import_module(_PREFIX + home), attribute)
            if own is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return own(name)

        vars(module)["__getattr__"] = look_up

    loader.exec_module = exec_module  # pyright: ignore[reportAttributeAccessIssue]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
