"""The autograd engine: tensors, ops, and the tape that differentiates them."""
