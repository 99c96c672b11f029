"""Initialization of MPI, after checking that the MPI library matches the launcher of this process.

The `mpi` extra installs MPICH, which mpi4py then prefers to a cluster's library. Under that cluster's `mpirun`, MPICH
either aborts without a message, or treats each process as a separate job, so that each would train alone.
"""

import os
import sys
from typing import Any

_OPEN_MPI_SIZE_VARIABLE = "OMPI_COMM_WORLD_SIZE"
_JOB_SIZE_VARIABLES = (_OPEN_MPI_SIZE_VARIABLE, "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_INSTALL_HINT = (
    'On a cluster that provides MPI, install only mpi4py and not the "mpi" extra: '
    "pip uninstall mpich && pip install mpi4py"
)


def load_mpi(uses_comm_world: bool) -> Any:
    """Import and initialize `mpi4py.MPI`, and return it. With `uses_comm_world`, also check the job size."""
    is_open_mpi_launch = _OPEN_MPI_SIZE_VARIABLE in os.environ
    try:
        import mpi4py

        if is_open_mpi_launch and "mpi4py.MPI" not in sys.modules:
            # Defer initialization until the vendor is known, because that is where a mismatched library aborts.
            mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError if it finds no MPI library.
        raise ImportError(
            'SyncReplicas requires mpi4py and an MPI library: pip install ".[mpi]", or only mpi4py on a cluster that '
            f"provides MPI ({error})"
        ) from error
    vendor = MPI.get_vendor()[0]
    if not MPI.Is_initialized():
        if is_open_mpi_launch and vendor == "MPICH":
            raise RuntimeError(f"Open MPI's mpirun launched this process, but mpi4py has loaded MPICH. {_INSTALL_HINT}")
        MPI.Init_thread()
    job_size = next((os.environ[name] for name in _JOB_SIZE_VARIABLES if name in os.environ), "1")
    if uses_comm_world and MPI.COMM_WORLD.Get_size() == 1 and job_size != "1":
        raise RuntimeError(f"{job_size} processes were launched, but {vendor}'s COMM_WORLD has size 1. {_INSTALL_HINT}")
    return MPI
