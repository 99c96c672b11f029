"""The numerical kernels behind the ops and the optimizers. They operate on arrays and do not depend on autograd.

A kernel writes its results into its leading arguments, and neither allocates arrays nor returns a value. Its wrapper
allocates the outputs and launches it through `minigrad.runtime`, so the call can be recorded and replayed.

Kernels often cast an index to `np.uint64`. That removes numba's check for negative indices, which prevents
vectorization.
"""
