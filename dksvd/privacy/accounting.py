"""Differential privacy of Gaussian sums.

Sums with noise σᵢ and bounds Δᵢ, even chosen adaptively, are together exactly as private as one
with σ/Δ = (Σ Δᵢ²/σᵢ²)^-½. So the accountant is asked once, for the whole run, and a sum with the
share s of the budget takes that multiplier over √s.
"""

from functools import cache

from dksvd.errors import Refusal


@cache
def noise_multiplier(epsilon: float, delta: float) -> float:
    """The least σ/Δ at which one Gaussian sum is (ε, δ)-differentially private."""
    try:
        from dp_accounting import get_sigma_gaussian
    except ImportError:
        raise Refusal("--epsilon needs an extra: pip install 'cloud-dksvd[dp]'") from None
    return float(get_sigma_gaussian(epsilon, delta))
