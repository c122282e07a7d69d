"""What a run must be for its clients' noise to cover all that they send."""

from hedgerow.common.layout import Layout
from hedgerow.common.secrecy import RefusalError
from hedgerow.experiment.config import Training
from hedgerow.numerics.privacy import check_mechanism

from .algorithm import Algorithm


def check_privacy(settings: Training, algorithm: Algorithm, layout: Layout) -> None:
    if not (settings.privacy_clip or settings.privacy_noise):
        return
    check_mechanism(settings.privacy_clip, settings.privacy_noise)
    if not algorithm.aggregates:
        raise RefusalError(f"{algorithm.name} sends no updates for privacy's noise to cover")
    if algorithm.remembers_clients:
        raise RefusalError(
            f"{algorithm.name} gives the server each client's memory, which privacy's noise does not cover"
        )
    if layout.size > layout.trained:
        raise RefusalError(
            "this model's running statistics would leave the clients without privacy's noise; "
            "use GroupNorm or LayerNorm in place of BatchNorm"
        )
