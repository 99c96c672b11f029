"""Random tensors: distributions, seeding and argument validation."""

import numpy as np
import pytest
from scipy import stats

import minigrad as mg


def test_samples_follow_their_distributions():
    normal_samples = mg.randn(20_001).data
    uniform_samples = mg.rand(100, 200, dtype=np.float64).data
    integer_samples = mg.randint(-2, 3, 5000).data
    assert (normal_samples.dtype, uniform_samples.shape, integer_samples.dtype) == (np.float32, (100, 200), np.int64)
    assert stats.kstest(normal_samples, "norm").pvalue > 0.01
    assert abs(np.corrcoef(normal_samples[:-1] ** 2, normal_samples[1:] ** 2)[0, 1]) < 0.03
    assert stats.kstest(uniform_samples.ravel(), "uniform").pvalue > 0.01
    assert stats.chisquare(np.bincount(integer_samples + 2)).pvalue > 0.01
    assert (integer_samples.min(), integer_samples.max()) == (-2, 2)


def test_manual_seed_determines_eager_and_compiled_samples():
    sample_normal = mg.compile(lambda: mg.randn(3))
    samples = []
    for seed, function in [(1, sample_normal), (1, sample_normal.__wrapped__), (1, sample_normal), (2, sample_normal)]:
        mg.manual_seed(seed)
        samples.append((*function().data, *function().data))
    assert samples[0] == samples[1] == samples[2]
    assert len({*samples[0], *samples[3]}) == 12


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda: mg.randint(3, 3, (2,)), ValueError, "high"),
        (lambda: mg.randn(2, dtype=np.int64), ValueError, "float32 or float64"),
    ],
)
def test_invalid_argument_raises(function, error_type, message):
    with pytest.raises(error_type, match=message):
        function()
