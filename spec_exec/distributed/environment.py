"""What a launcher's environment variables say, and an environment without them."""

import os

_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_STEP_ID")
# Not SLURM_NTASKS, which a batch script has too, though it runs once.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_PREFIXES = (
    *("OMPI_", "PMIX_", "PMI_", "PRTE_", "SLURM_", "MPI_", "UCX_"),
    *("I_MPI_", "HYDRA_", "KMP_", "MPICH_", "MV2_", "CRAY_"),
)


def launched_size() -> int:
    """How many copies of this process a launcher started."""
    return next((int(os.environ[name]) for name in _SIZES if name in os.environ), 1)


def outside_the_job() -> dict[str, str]:
    """For a child that must not take itself for a rank."""
    # A batch script is no rank, and its tuning stays. mpiexec would spread over its nodes, if it saw them.
    prefixes = _PREFIXES if any(name in os.environ for name in _RANKS) else "SLURM_"
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) or name.startswith("OMPI_ALLOW_RUN_AS_ROOT")
    }
