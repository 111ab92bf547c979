"""What a launcher's environment variables say, and an environment without them."""

import os

# Any one of these shows that this process is a rank.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_STEP_ID")
# These hold the number of ranks. SLURM_NTASKS is not among them: a batch script has it too, though it runs once.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# The variables of launchers and MPI libraries begin with these.
_LAUNCHER_PREFIXES = (
    "OMPI_",
    "PMIX_",
    "PMI_",
    "PRTE_",
    "SLURM_",
    "MPI_",
    "UCX_",
    "I_MPI_",
    "HYDRA_",
    "KMP_",
    "MPICH_",
    "MV2_",
    "CRAY_",
)


def launched_size() -> int:
    """Returns how many copies of this process a launcher started; 1 if there was no launcher."""
    for name in _SIZE_VARIABLES:
        if name in os.environ:
            return int(os.environ[name])
    return 1


def outside_the_job() -> dict[str, str]:
    """Returns the environment without the launcher's variables, for a child that must not take itself for a rank."""
    is_rank = any(name in os.environ for name in _RANK_VARIABLES)
    # A batch script is no rank, so its MPI tuning stays. Slurm's variables still go: if mpiexec saw them, it would
    # start ranks on all of the script's nodes.
    dropped_prefixes = _LAUNCHER_PREFIXES if is_rank else ("SLURM_",)
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped_prefixes) or name.startswith("OMPI_ALLOW_RUN_AS_ROOT")
    }
