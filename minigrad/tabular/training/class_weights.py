"""Class weights, which change the predicted class but not the predicted probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.validation import NON_NEGATIVE

type ClassWeight = str | Mapping[Any, float] | None


def compute_class_weights(
    class_weight: ClassWeight, classes: Sequence[Any] | None, y: Array, sample_weights: Array | None
) -> list[float] | None:
    """Return the weight of each class. `"balanced"` equalizes the classes' total `sample_weights`."""
    if class_weight is None:
        return None
    if classes is None:
        raise ValueError("class_weight requires classification, but the task is regression; see --task")
    if class_weight == "balanced":
        class_totals = np.bincount(y.astype(np.intp), sample_weights, len(classes))
        return np.divide(class_totals.mean(), class_totals, out=np.zeros(len(classes)), where=class_totals > 0).tolist()
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a mapping from label to weight, got {class_weight!r}")

    weights = [1.0] * len(classes)
    # A label also matches by its text, since the command line passes only strings.
    class_indices = {key: index for index, label in enumerate(classes) for key in (str(label), label)}
    for label, weight in class_weight.items():
        index = class_indices.get(label, class_indices.get(str(label)))
        if index is None:
            raise ValueError(f"class_weight has the unknown label {label!r}, expected one of {list(classes)[:40]}")
        weights[index] = NON_NEGATIVE.check(f"class_weight[{label!r}]", weight)
    if not any(weights):
        raise ValueError("class_weight must be above 0 for at least one class, got all zeros")
    return weights
