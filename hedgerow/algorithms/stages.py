"""The stages that a run's settings ask for, and what the run must be for them to hold."""

import torch

from hedgerow.aggregation.compression import FEWEST_VALUES, Compression
from hedgerow.aggregation.pipeline import Pipeline
from hedgerow.aggregation.privacy import Privacy
from hedgerow.aggregation.stages import STAGES, Stage
from hedgerow.common.errors import UnknownNameError
from hedgerow.common.layout import Layout
from hedgerow.common.secrecy import RefusalError
from hedgerow.common.spec import links_of
from hedgerow.experiment.config import Training

from .algorithm import Algorithm


def make_stages(settings: Training, algorithm: Algorithm, layout: Layout, device: torch.device) -> Pipeline:
    """Privacy comes first, so every stage that a server can name sees only what already has its noise."""
    try:
        stages = [STAGES.build(spec) for spec in links_of(settings.stages) if settings.stages]
    except UnknownNameError as error:
        raise RefusalError(f"{error} (a stage is a plugin, which the server and each client must load)") from None
    if settings.privacy_clip or settings.privacy_noise:
        stages.insert(0, Privacy(clip=settings.privacy_clip, noise=settings.privacy_noise))
        _check_cover(stages, algorithm, layout)
    if stages and not algorithm.aggregates:
        raise RefusalError(f"{algorithm.name} sends no updates for privacy's noise or any other stage to cover")
    if settings.compression != "none":
        _check_compressible(stages, algorithm)
        stages += [Compression()] if layout.trained >= FEWEST_VALUES else []
    return Pipeline(stages, layout, device, settings.seed, layout.trained * algorithm.remembers_clients)


def _check_compressible(stages: list[Stage], algorithm: Algorithm) -> None:
    if not algorithm.aggregates:
        raise RefusalError(f"{algorithm.name} sends no updates to compress; set compression to none")
    for stage in stages:
        if stage.defines("receive"):
            raise RefusalError(f"{stage.name} has its own form on the wire; drop it, or set compression to none")


def _check_cover(stages: list[Stage], algorithm: Algorithm, layout: Layout) -> None:
    """The noise must cover all that a client sends."""
    for stage in stages:
        if stage.defines("on_step"):
            raise RefusalError(f"{stage.name} would see each gradient before privacy's noise; drop one of the two")
    if algorithm.remembers_clients:
        raise RefusalError(
            f"{algorithm.name} gives the server each client's memory, which privacy's noise does not cover"
        )
    if layout.size > layout.trained:
        raise RefusalError(
            "this model's running statistics would leave the clients without privacy's noise; "
            "use GroupNorm or LayerNorm in place of BatchNorm"
        )
