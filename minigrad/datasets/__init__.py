"""Small datasets: the UCI handwritten digits, and synthetic problems with one or two features."""

from minigrad.datasets.digits import load_digits, split_digits
from minigrad.datasets.synthetic import circles, curve, moons, spiral, xor

__all__ = ["circles", "curve", "load_digits", "moons", "spiral", "split_digits", "xor"]
