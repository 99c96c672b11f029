"""Fixtures for the table reader tests."""

import pytest

from minigrad import tabular
from tests.tabular.io.helpers import make_shop_table


@pytest.fixture(scope="package")
def model():
    """A regression model with the input columns c, a and b, and the target y."""
    return tabular.train(make_shop_table(200), "y", epochs=5, folds=2)


@pytest.fixture
def write_csv(tmp_path):
    """A function that writes its arguments as the lines of a file, and returns the path."""

    def write_lines(*lines):
        path = tmp_path / "t.csv"
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path

    return write_lines
