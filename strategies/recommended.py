"""The name that `five-debts` had in release 0.1.0. The spec `recommended` now names another rule."""

from hedgerow.strategies.five_debts import FiveDebts

Recommended = FiveDebts
