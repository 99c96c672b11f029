"""The datasets that a run trains on, each with the source code that loads it in an exported script."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minigrad import Tensor, datasets, nn
from minigrad.arrays import Array

if TYPE_CHECKING:  # `tabular` is slow to import, and most runs do not use it
    from minigrad.tabular import EncodedTable

SYNTHETIC_DATASET_NAMES = ("spiral", "circles", "xor", "moons", "curve")  # public functions of `minigrad.datasets`
DATASET_NAMES = (*SYNTHETIC_DATASET_NAMES, "digits", "table")
TEST_POINT_COUNT = 200
MAX_EVALUATION_ROWS = 2000  # per split, so that the time per frame does not grow with the size of a table


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training split and a test split, with the metadata that the page displays."""

    X: Array
    y: Array
    X_test: Array
    y_test: Array
    input_names: list[str]
    classes: list[str]  # empty for regression
    source_code: str  # Python statements that define `X`, `y`, `X_test` and `y_test`
    target_name: str = "y"
    image_size: int = 0  # the side length in pixels if each row is a square image, otherwise 0
    table: EncodedTable | None = None

    @property
    def loss_function(self) -> Callable[..., Tensor]:
        """Cross-entropy for classification, and mean squared error for regression."""
        return nn.cross_entropy if self.classes else nn.mse_loss

    @property
    def axis_count(self) -> int:
        """The number of inputs, excluding trailing missing-value indicators of the first two."""
        indicator_names = {f"{name} is missing" for name in self.input_names[:2]}
        return len(self.input_names) - len(indicator_names.intersection(self.input_names[-2:]))

    @property
    def training_sample(self) -> tuple[Array, Array]:
        """The inputs and targets of the training rows on which metrics are computed."""
        return self.X[:MAX_EVALUATION_ROWS], self.y[:MAX_EVALUATION_ROWS]

    @property
    def test_sample(self) -> tuple[Array, Array]:
        """The inputs and targets of the test rows on which metrics are computed."""
        return self.X_test[:MAX_EVALUATION_ROWS], self.y_test[:MAX_EVALUATION_ROWS]

    def unscale_targets(self, y: Array) -> Array:
        """Convert `y` to the original units. Only a table's targets are standardized."""
        if self.table is None:
            return y
        return y.astype(float) * self.table.scale + self.table.centre


def load_builtin_dataset(name: str, point_count: int, noise: float, seed: int) -> Dataset:
    """Load the digits, or generate the synthetic dataset `name` with `point_count` training points."""
    if name == "digits":
        training_split, test_split = datasets.split_digits()
        pixel_names = [f"pixel {row}, {column}" for row in range(8) for column in range(8)]
        source_code = "(X, y), (X_test, y_test) = mg.datasets.split_digits()"
        return Dataset(*training_split, *test_split, pixel_names, list("0123456789"), source_code, image_size=8)
    generate_points = getattr(datasets, name)
    X, y = generate_points(point_count, noise, seed)
    X_test, y_test = generate_points(TEST_POINT_COUNT, noise, seed + 1)
    source_code = (
        f"X, y = mg.datasets.{name}({point_count}, noise={noise}, seed={seed})\n"
        f"X_test, y_test = mg.datasets.{name}({TEST_POINT_COUNT}, noise={noise}, seed={seed + 1})"
    )
    if name == "curve":
        return Dataset(X, y, X_test, y_test, ["x"], [], source_code)
    return Dataset(X, y, X_test, y_test, ["x₁", "x₂"], ["class 0", "class 1"], source_code)
