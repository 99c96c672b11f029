"""Classification and regression on tables, with an ensemble of small MLPs.

`train` fits a `TableModel` on a file or a DataFrame, and `load` reads a saved one. `encode` returns a table as arrays
for a custom training loop, and `compare` ranks optimizers on a table.
"""

import importlib
from typing import TYPE_CHECKING

from minigrad.tabular.encoded_table import EncodedTable, encode
from minigrad.tabular.io.readers import column_names
from minigrad.tabular.model import TableModel, load

__all__ = ["Comparison", "EncodedTable", "Recipe", "TableModel", "column_names", "compare", "encode", "load", "train"]

# These names are imported on first use, so that loading a model and predicting do not import the training code.
_LAZY_EXPORTS = {
    "Comparison": "minigrad.tabular.comparison.results",
    "compare": "minigrad.tabular.comparison.search",
    "Recipe": "minigrad.tabular.training.config",
    "train": "minigrad.tabular.training.api",
}

if TYPE_CHECKING:
    from minigrad.tabular.comparison.results import Comparison
    from minigrad.tabular.comparison.search import compare
    from minigrad.tabular.training.api import train
    from minigrad.tabular.training.config import Recipe
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_EXPORTS})
