"""`mg.compile`: record a function's kernel calls, guard the Python state that it read, optimize, and replay."""
