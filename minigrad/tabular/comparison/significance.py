"""A paired t-test for the difference between the test errors of two optimizers."""

import math

import numpy as np

from minigrad.arrays import Array


def compute_p_value(differences: Array) -> float:
    """Return the two-sided p-value for a zero mean of paired error `differences`, of shape (seeds, test rows).

    The mean varies with both the seeds and the test rows. Its variance is the sum of the two components, and the
    degrees of freedom follow the Welch–Satterthwaite equation.
    """
    sample_sizes = np.array(differences.shape)
    seed_variance = differences.mean(axis=1).var(ddof=1)
    row_variance = differences.mean(axis=0).var(ddof=1)
    variances = np.array([seed_variance, row_variance]) / sample_sizes
    if not variances.any():
        return 0.0 if differences.any() else 1.0
    variance_fractions = variances / variances.sum()
    t_statistic = abs(differences.mean()) / math.sqrt(variances.sum())
    degrees_of_freedom = 1 / (variance_fractions**2 / (sample_sizes - 1)).sum()
    return compute_t_tail_probability(t_statistic, degrees_of_freedom)


def compute_t_tail_probability(t: float, degrees_of_freedom: float) -> float:
    """Return P(|T| > t) for Student's t-distribution, by numerical integration.

    With ν = `degrees_of_freedom` and T = √ν·tan θ, the density of θ is proportional to cos(θ)^(ν − 1).
    """

    def integrate_density(start_angle: float) -> float:
        angles = np.linspace(start_angle, math.pi / 2, 20_001)
        return float(np.trapezoid(np.abs(np.cos(angles)) ** (degrees_of_freedom - 1), angles))

    return integrate_density(math.atan(t / math.sqrt(degrees_of_freedom))) / integrate_density(0)
