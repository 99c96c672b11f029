"""Data-parallel training in several processes. All code that uses MPI is in this package."""
