"""Differential privacy of Gaussian sums.

Sums with noise σᵢ and sensitivities Δᵢ, even chosen adaptively, are together as private as one
with σ/Δ = (Σ Δᵢ²/σᵢ²)^-½. So the accountant is asked once, for the whole run, and a sum with the
share s of the budget takes that multiplier over √s. These sums get half of δ. The other half
is the chance that a name which only one row holds is selected.
"""

import math
from functools import cache
from types import ModuleType

from dksvd.base.errors import Refusal


@cache
def noise_multiplier(epsilon: float, delta: float) -> float:
    """The least σ/Δ at which one Gaussian sum is (ε, δ/2)-differentially private."""
    return float(_accountant().get_sigma_gaussian(epsilon, delta / 2))


def epsilon_spent(epsilon: float, delta: float, share: float) -> float:
    """The ε, at the same δ, of a run that stopped after this share of its budget.

    Stopping may depend on the sums. That is allowed for, since Gaussian sums compose in the same
    way when their number and sizes are chosen adaptively.
    """
    if share > 1 - 1e-9:
        return epsilon
    multiplier = noise_multiplier(epsilon, delta) / math.sqrt(share)
    return min(epsilon, float(_accountant().get_epsilon_gaussian(multiplier, delta / 2)))


def _accountant() -> ModuleType:
    try:
        import dp_accounting
    except ImportError:
        raise Refusal("--epsilon needs an extra: pip install 'cloud-dksvd[dp]'") from None
    return dp_accounting
