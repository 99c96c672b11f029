"""The built-in optimizers. `minigrad.optim` exports all of them.

`explain` prints the statements of each `Rule`'s `constants` and `update` as equations, so their local variables are
the symbols of the class docstring, with `rate` for the effective learning rate and `eta` for the step η.
"""
