"""A Flower `Strategy` for each rule. Each takes its rule's parameters, and `RobustStrategy`'s, as keywords."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flwr.app import ArrayRecord

from hedgerow.strategies import (
    autogm,
    bucketing,
    bulyan,
    caf,
    centered_clipping,
    clipped_clustering,
    clipping,
    clustering,
    dnc,
    five_debts,
    flame,
    fldetector,
    fltrust,
    foolsgold,
    geomed,
    krum,
    lasa,
    mda,
    meamed,
    mean,
    median,
    momentum,
    monna,
    multi_krum,
    nnm,
    robust_learning_rate,
    signguard,
    smea,
    steering_filter,
    trimmed_mean,
    validated,
)

from .strategy import RobustStrategy

Named = TypeVar("Named", bound=type[RobustStrategy])


def _described(cls: Named) -> Named:
    """Give `help()` the rule's description, and every argument by name."""
    assert cls.rule_type
    shared = inspect.signature(RobustStrategy.__init__).parameters
    initialise: Any = cls.__init__
    own = inspect.signature(initialise).parameters.values()
    arguments = {each.name: each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "rule"}
    for name, default in cls.rule_type.parameters().items():
        arguments[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
    for name, each in shared.items():
        if each.kind is each.KEYWORD_ONLY:
            arguments.setdefault(name, each.replace(annotation=each.empty))

    def __init__(self: RobustStrategy, *positional: Any, **keywords: Any) -> None:
        initialise(self, *positional, **keywords)

    vars(__init__)["__signature__"] = inspect.Signature(list(arguments.values()))
    cls.__init__ = cast(Any, __init__)
    usage = (inspect.getdoc(RobustStrategy) or "").partition("\n\n")[2]
    usage = "\n".join(line for line in usage.splitlines() if not line.lstrip().startswith("rule:"))
    cls.__doc__ = "\n\n".join(filter(None, [inspect.getdoc(cls.rule_type), cls.__doc__, usage]))
    return cls


@_described
class Mean(RobustStrategy):
    rule_type = mean.Mean


@_described
class Krum(RobustStrategy):
    rule_type = krum.Krum


@_described
class GeoMed(RobustStrategy):
    rule_type = geomed.GeoMed


@_described
class AutoGM(RobustStrategy):
    rule_type = autogm.AutoGM


@_described
class Median(RobustStrategy):
    rule_type = median.Median


@_described
class TrimmedMean(RobustStrategy):
    rule_type = trimmed_mean.TrimmedMean


@_described
class CenteredClipping(RobustStrategy):
    rule_type = centered_clipping.CenteredClipping


@_described
class Clustering(RobustStrategy):
    rule_type = clustering.Clustering


@_described
class ClippedClustering(RobustStrategy):
    rule_type = clipped_clustering.ClippedClustering


@_described
class MultiKrum(RobustStrategy):
    rule_type = multi_krum.MultiKrum


@_described
class Bulyan(RobustStrategy):
    rule_type = bulyan.Bulyan


@_described
class MeaMed(RobustStrategy):
    rule_type = meamed.MeaMed


@_described
class CAF(RobustStrategy):
    rule_type = caf.CAF


@_described
class DnC(RobustStrategy):
    rule_type = dnc.DnC


@_described
class SignGuard(RobustStrategy):
    rule_type = signguard.SignGuard


@_described
class FLAME(RobustStrategy):
    rule_type = flame.FLAME


@_described
class FoolsGold(RobustStrategy):
    rule_type = foolsgold.FoolsGold


@_described
class FLDetector(RobustStrategy):
    rule_type = fldetector.FLDetector


@_described
class RobustLearningRate(RobustStrategy):
    rule_type = robust_learning_rate.RobustLearningRate


@_described
class LASA(RobustStrategy):
    rule_type = lasa.LASA


@_described
class MDA(RobustStrategy):
    rule_type = mda.MDA


@_described
class SMEA(RobustStrategy):
    rule_type = smea.SMEA


@_described
class MoNNA(RobustStrategy):
    rule_type = monna.MoNNA


@_described
class Recommended(RobustStrategy):
    rule_type = steering_filter.SteeringFilter


@_described
class SteeringFilter(RobustStrategy):
    rule_type = steering_filter.SteeringFilter


@_described
class FiveDebts(RobustStrategy):
    rule_type = five_debts.FiveDebts


@_described
class Momentum(RobustStrategy):
    rule_type = momentum.Momentum


@_described
class NNM(RobustStrategy):
    rule_type = nnm.NNM


@_described
class ARC(RobustStrategy):
    rule_type = clipping.ARC


@_described
class Clipping(RobustStrategy):
    rule_type = clipping.Clipping


@_described
class Bucketing(RobustStrategy):
    rule_type = bucketing.Bucketing


class _WithServerData(RobustStrategy):
    """`server_update` trains the arrays that it is given on the server's own data, and returns the new ones."""

    def __init__(self, server_update: Callable[[ArrayRecord], ArrayRecord], **keywords: Any) -> None:
        super().__init__(server_update=server_update, **keywords)


@_described
class FLTrust(_WithServerData):
    rule_type = fltrust.FLTrust


@_described
class Validated(_WithServerData):
    rule_type = validated.Validated
