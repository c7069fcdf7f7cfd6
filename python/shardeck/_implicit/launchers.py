"""What a launcher's environment says about a process that has no process group."""

import os
import sys

from shardeck._implicit.lightning.host import LIGHTNING

# Each counts the processes of one launch: by torchrun, srun, Open MPI, MPICH or Intel MPI, MVAPICH,
# jsrun, Flux and Horovod.
_SIZES = (
    *("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    *("MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE", "FLUX_JOB_SIZE", "HOROVOD_SIZE"),
)


def check_alone() -> None:
    """Raises if a process that is about to read everything was launched among others."""
    advice = "call init_process_group first"
    if any(package in sys.modules for package in LIGHTNING):
        if {"NODE_RANK", "LOCAL_RANK"} <= os.environ.keys() and "RANK" not in os.environ:
            # Lightning's launcher reruns the script, which must go as it did in the first process.
            # That one was alone until `fit`, and the Trainer will give both their topology.
            return
        advice += " (under Lightning, wait until setup() or fabric.launch())"
    # A batch script has SLURM_NTASKS too, but it is always task 0.
    names = (*_SIZES, "SLURM_NTASKS") if os.environ.get("SLURM_PROCID", "0") != "0" else _SIZES
    for name in names:
        if (size := os.environ.get(name, "").strip()) not in ("", "0", "1"):
            raise RuntimeError(
                f"{name} is {size} but there is no process group, so every rank would read the "
                f"same data: {advice}, or pass num_replicas and rank. If the processes are "
                "separate runs, pass num_replicas=1"
            )
