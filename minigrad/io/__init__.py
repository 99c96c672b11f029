"""File I/O: atomic writes, overwrite protection, and the versioned file format of models and checkpoints."""
