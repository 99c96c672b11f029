"""The report's examples of the largest prediction errors, shown as images or as a table."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.image import imsave

from minigrad.arrays import Array
from minigrad.display.formatting import format_number, format_quantity, truncate_names
from minigrad.display.sections import Section

MAX_EXAMPLES = 12
MAX_DISPLAYED_FEATURES = 8
# The range of side lengths, in pixels, for which a row can be detected as a square image.
_MIN_IMAGE_SIZE = 6
_MAX_IMAGE_SIZE = 128


class ErrorExamples(NamedTuple):
    """A table of the worst predictions, with one image data URL per table row if the inputs are images."""

    table: Section
    image_urls: list[str]


class InputFormatter(NamedTuple):
    """How to display the inputs of the evaluated rows."""

    format_row: Callable[[int], str]
    show_row_index: bool = True  # False if the indices do not refer to the user's data
    images: Array | None = None

    @staticmethod
    def from_array(X: Array, feature_names: Sequence[str] | None, show_row_index: bool) -> InputFormatter:
        """Create a formatter for the rows of `X`, which are displayed as images if they appear to be images."""

        def format_row(row_index: int) -> str:
            cells = [format_number(value, 4) for value in X[row_index].ravel()[:MAX_DISPLAYED_FEATURES].tolist()]
            if feature_names is not None:
                cells = [f"{name} = {cell}" for name, cell in zip(feature_names, cells, strict=True)]
            return join_features(cells, X[row_index].size)

        return InputFormatter(format_row, show_row_index, _detect_images(X))


def join_features(cells: Sequence[str], feature_count: int) -> str:
    """Join the first `MAX_DISPLAYED_FEATURES` cells, and state how many of `feature_count` are omitted."""
    text = ", ".join(cells[:MAX_DISPLAYED_FEATURES])
    if feature_count > MAX_DISPLAYED_FEATURES:
        text += f", and {feature_count - MAX_DISPLAYED_FEATURES:,} more"
    return text


def select_misclassified_examples(
    formatter: InputFormatter,
    y_true: Array,
    y_pred: Array,
    confidence: Array | None,
    class_names: Sequence[str],
    data_description: str,
) -> ErrorExamples:
    """Return the most confident misclassifications, or a random sample if `confidence` is None or not finite."""
    if confidence is not None and not np.isfinite(confidence).all():
        confidence = None
    error_indices = np.flatnonzero(y_true != y_pred)
    if confidence is None:
        sort_keys = np.random.default_rng(0).random(error_indices.size)
        order_text = "These are a random sample."
    else:
        sort_keys = -confidence[error_indices]
        order_text = "The most confident errors are listed first."
    row_indices = error_indices[np.argsort(sort_keys, kind="stable")[:MAX_EXAMPLES]]
    if error_indices.size:
        caption = f"The model misclassified {error_indices.size:,} of the {data_description}. {order_text}"
    else:
        caption = f"The model misclassified none of the {data_description}."

    short_names = truncate_names(class_names, 40)
    columns = {
        "True": [short_names[label] for label in y_true[row_indices]],
        "Predicted": [short_names[label] for label in y_pred[row_indices]],
    }
    if confidence is not None:
        columns["Confidence"] = [f"{probability:.0%}" for probability in confidence[row_indices]]
    return _build_examples(formatter, row_indices, columns, caption)


def select_largest_errors(
    formatter: InputFormatter, y_true: Array, y_pred: Array, data_description: str
) -> ErrorExamples:
    """Return the regression rows with the largest absolute error in any output. A NaN counts as infinite."""
    y_true = y_true.reshape(len(y_true), -1)
    y_pred = y_pred.reshape(len(y_true), -1)
    errors = np.nan_to_num(np.abs(y_true - y_pred), nan=np.inf)
    row_indices = np.argsort(-errors.max(axis=1), kind="stable")[:MAX_EXAMPLES]
    output_indices = errors[row_indices].argmax(axis=1)
    columns = {
        "True": [format_quantity(value, 4) for value in y_true[row_indices, output_indices]],
        "Predicted": [format_quantity(value, 4) for value in y_pred[row_indices, output_indices]],
    }
    caption = f"The largest errors among the {data_description}."
    if y_true.shape[1] > 1:
        caption += " Each row shows the output with the largest error."
    return _build_examples(formatter, row_indices, columns, caption)


def _build_examples(
    formatter: InputFormatter, row_indices: Array, columns: dict[str, list[str]], caption: str
) -> ErrorExamples:
    if formatter.show_row_index:
        columns["Row"] = [str(index) for index in row_indices]
    image_urls = []
    if formatter.images is None:
        columns["Inputs"] = [formatter.format_row(index) for index in row_indices]
    else:
        image_urls = [_encode_png_url(image) for image in formatter.images[row_indices]]
    rows = list(zip(*columns.values(), strict=True))
    return ErrorExamples(Section("Prediction errors", caption, list(columns), rows), image_urls)


@np.errstate(all="ignore")
def _detect_images(X: Array) -> Array | None:
    """Return `X` reshaped to square images if adjacent pixels covary more than distant ones, and otherwise None."""
    feature_count = X[0].size
    size = math.isqrt(feature_count)
    if size**2 != feature_count or not _MIN_IMAGE_SIZE <= size <= _MAX_IMAGE_SIZE or len(X) < 8:
        return None
    sample = X[:200].reshape(-1, size, size).astype(float)
    deviations = sample - sample.mean(axis=0)
    vertical_covariance = (deviations[:, 1:] * deviations[:, :-1]).mean()
    horizontal_covariance = (deviations[..., 1:] * deviations[..., :-1]).mean()
    distant_covariance = (deviations * np.roll(deviations, (size // 2, size // 2), (1, 2))).mean()
    threshold = max(distant_covariance, 0) + 0.1 * deviations.var()
    return X.reshape(-1, size, size) if min(vertical_covariance, horizontal_covariance) > threshold else None


def _encode_png_url(image: Array) -> str:
    stream = io.BytesIO()
    imsave(stream, image.astype(float), cmap="gray_r", format="png")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
