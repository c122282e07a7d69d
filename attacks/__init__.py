"""Byzantine behaviour, as mixins on the honest client. An attack in any file of this folder is found by itself."""

from typing import TYPE_CHECKING, Any

from hedgerow.attacks.attack import ATTACKS, Attack, InformedAttack, Scene, make_attack
from hedgerow.attacks.work import AttackWork, Knowledge
from hedgerow.common.spec import import_folder

import_folder(__name__)
globals().update(_BUILT_IN := {attack.__name__: attack for attack in ATTACKS.values()})

__all__ = ["ATTACKS", "Attack", "AttackWork", "InformedAttack", "Knowledge", "Scene", "make_attack"]
__all__ += _BUILT_IN  # pyright: ignore[reportUnsupportedDunderAll]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
