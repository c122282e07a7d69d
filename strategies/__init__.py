"""Robust aggregation: `make_rule` for a bare matrix, and a Flower `Strategy` for each rule."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hedgerow.common.spec import import_folder
from hedgerow.strategies.chain import PreAggregator, Prepared, make_rule
from hedgerow.strategies.context import RoundContext, ServerData
from hedgerow.strategies.rule import RULES, Aggregate, Rule, Step
from hedgerow.strategies.state import State

import_folder("hedgerow.strategies")

STRATEGY_NAMES = {rule.__name__ if name == rule.name else name.title(): rule for name, rule in RULES.items()}
"""Each built-in rule, by the name of its Flower strategy."""

if TYPE_CHECKING:
    from hedgerow.flower.named import WithServerData
    from hedgerow.flower.strategy import RobustStrategy

    # Only so that editors can offer these names. A rule that is missing here has its strategy all the same.
    AgreementFilter = RobustStrategy
    AlignIns = RobustStrategy
    ARC = RobustStrategy
    AutoGM = RobustStrategy
    Bucketing = RobustStrategy
    Bulyan = RobustStrategy
    CAF = RobustStrategy
    CenteredClipping = RobustStrategy
    ClippedClustering = RobustStrategy
    Clipping = RobustStrategy
    Clustering = RobustStrategy
    DnC = RobustStrategy
    FiveDebts = RobustStrategy
    FLAME = RobustStrategy
    FLDetector = RobustStrategy
    FoolsGold = RobustStrategy
    GeoMed = RobustStrategy
    Krum = RobustStrategy
    LASA = RobustStrategy
    MDA = RobustStrategy
    MeaMed = RobustStrategy
    Mean = RobustStrategy
    Median = RobustStrategy
    Momentum = RobustStrategy
    MoNNA = RobustStrategy
    MultiKrum = RobustStrategy
    NNM = RobustStrategy
    Recommended = RobustStrategy
    RobustLearningRate = RobustStrategy
    SignGuard = RobustStrategy
    SMEA = RobustStrategy
    SteeringFilter = RobustStrategy
    TrimmedMean = RobustStrategy
    FLTrust = WithServerData
    ServerGains = WithServerData
    Validated = WithServerData

__all__ = ["RULES", "Aggregate", "PreAggregator", "Prepared", "RoundContext", "Rule", "ServerData", "State", "Step"]
__all__ += ["RobustStrategy", "make_rule"]
__all__ += STRATEGY_NAMES  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    # Flower's server side loads on first use: rules and clients do without it.
    if name in __all__:
        return getattr(import_module("hedgerow.flower.named"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
