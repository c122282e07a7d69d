"""Byzantine behaviour, as mixins on the honest client."""

from hedgerow.attacks.absent import Absent
from hedgerow.attacks.adaptive import Adaptive
from hedgerow.attacks.alie import ALIE
from hedgerow.attacks.attack import ATTACKS, Attack, InformedAttack, Knowledge, Scene, make_attack
from hedgerow.attacks.backdoor import Backdoor
from hedgerow.attacks.blind_spot import BlindSpot
from hedgerow.attacks.dead_relu import DeadReLU
from hedgerow.attacks.distributed_backdoor import DistributedBackdoor
from hedgerow.attacks.fang import Fang
from hedgerow.attacks.informed_backdoors import ConstrainedBackdoor, ModelReplacement, Neurotoxin
from hedgerow.attacks.ipm import IPM
from hedgerow.attacks.label_flip import LabelFlip
from hedgerow.attacks.mimic import Mimic
from hedgerow.attacks.min_max import MinMax, MinSum
from hedgerow.attacks.noise import Noise
from hedgerow.attacks.optimal import OptimalALIE, OptimalIPM
from hedgerow.attacks.poisoned_fl import PoisonedFL
from hedgerow.attacks.push import Drift, Flatter
from hedgerow.attacks.search import Search
from hedgerow.attacks.sign_flip import SignFlip
from hedgerow.attacks.stall import Stall
from hedgerow.attacks.targeted_flip import TargetedFlip

__all__ = [
    "ALIE",
    "ATTACKS",
    "IPM",
    "Absent",
    "Adaptive",
    "Attack",
    "Backdoor",
    "BlindSpot",
    "ConstrainedBackdoor",
    "DeadReLU",
    "DistributedBackdoor",
    "Drift",
    "Fang",
    "Flatter",
    "InformedAttack",
    "Knowledge",
    "LabelFlip",
    "Mimic",
    "MinMax",
    "MinSum",
    "ModelReplacement",
    "Neurotoxin",
    "Noise",
    "OptimalALIE",
    "OptimalIPM",
    "PoisonedFL",
    "Scene",
    "Search",
    "SignFlip",
    "Stall",
    "TargetedFlip",
    "make_attack",
]
