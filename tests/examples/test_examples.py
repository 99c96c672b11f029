"""Run each example script in a subprocess, and check its output."""

import gzip
import re
import struct

import numpy as np
import pytest

from tests.helpers import PROJECT_ROOT, run_python

pytestmark = pytest.mark.slow

EXAMPLES = PROJECT_ROOT / "examples"


def parse_accuracy(process):
    """Return the test accuracy that `process` stdout, in percent."""
    return float(re.search(r"test accuracy ([\d.]+)%", process.stdout)[1])


def test_train_by_hand_reaches_high_accuracy():
    assert parse_accuracy(run_python(EXAMPLES / "train_by_hand.py")) > 95


@pytest.mark.parametrize(
    ("name", "pattern", "has_converged"),
    [
        (
            "character_model",
            r"baseline (\S+)\nmodel (\S+)\nSamples: \w",
            lambda baseline_loss, loss: loss < 0.75 * baseline_loss,
        ),
        ("autoencoder", r"baseline (\S+), model (\S+)", lambda baseline_loss, loss: loss < baseline_loss - 2),
        ("q_learning", r"policy (\d+), model (\d+)", lambda random_score, score: score > 10 * random_score),
        ("physics_informed", r"maximum error (\S+), in float32", lambda error: error < 1e-3),
        ("attention", r"test accuracy (\S+)%", lambda percent: percent > 99),
    ],
)
def test_compiled_example_converges(name, pattern, has_converged, tmp_path):
    stdout = run_python("-W", "error", EXAMPLES / f"{name}.py", cwd=tmp_path, MPLBACKEND="agg").stdout
    assert has_converged(*map(float, re.search(pattern, stdout).groups())), stdout
    assert (tmp_path / f"{name}.png").exists() == (name != "character_model")


def test_minimize_rosenbrock_converges_with_every_method():
    rows = re.findall(r"(\d+) steps to \((.*), (.*)\)", run_python(EXAMPLES / "minimize_rosenbrock.py").stdout)
    step_counts, *final_coordinates = np.array(rows, float).T
    np.testing.assert_allclose(final_coordinates, 1, atol=0.03)
    assert step_counts[0] > step_counts[1] > step_counts[2]


@pytest.fixture
def idx_directory(tmp_path, rng):
    """IDX files of noise images, each with one white row at index `2 * label`. The training files are gzipped."""
    for split, sample_count, suffix, encode in [("train", 640, ".gz", gzip.compress), ("t10k", 50, "", bytes)]:
        labels = rng.integers(10, size=sample_count, dtype=np.uint8)
        images = rng.integers(60, size=(sample_count, 28, 28), dtype=np.uint8)
        images[np.arange(sample_count), 2 * labels] = 255
        for name, array in [("images", images), ("labels", labels)]:
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{split}-{name}-idx{array.ndim}-ubyte{suffix}").write_bytes(encode(header + array.tobytes()))
    return tmp_path


def test_fashion_mnist_reads_idx_files(idx_directory):
    # Some archive tools extract the file with a dot before "idx".
    (idx_directory / "t10k-images-idx3-ubyte").rename(idx_directory / "t10k-images.idx3-ubyte")
    assert parse_accuracy(run_python(EXAMPLES / "fashion_mnist.py", idx_directory)) > 95


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("t10k-labels-idx1-ubyte", lambda path: path.unlink(), "has no file"),
        ("t10k-labels-idx1-ubyte", lambda path: path.write_text("<html>Not found</html>"), "is not a"),
        ("t10k-images-idx3-ubyte", lambda path: path.write_bytes(path.read_bytes()[:-1]), "for header shape"),
        ("train-images-idx3-ubyte.gz", lambda path: path.write_bytes(path.read_bytes()[:99]), "cannot read"),
    ],
)
def test_fashion_mnist_reports_corrupt_file(idx_directory, name, corrupt_file, message):
    corrupt_file(idx_directory / name)
    error = run_python(EXAMPLES / "fashion_mnist.py", idx_directory, status=2).stderr
    assert name in error
    assert message in error


def test_custom_optimizer_reaches_high_accuracy():
    assert parse_accuracy(run_python(EXAMPLES / "custom_optimizer.py")) > 95
