"""The runner of all studies."""

from rtbsim.execution.runner import TaskRunner
from rtbsim.studies.warmup import compile_engine


class Runner(TaskRunner):
    """Runs tasks in this process, on local workers or on a Dask cluster, with the same results.

    workers: the number of processes; 1 is this process, and None is one for each core.
    scheduler: a Dask scheduler's address, a cluster object or a Client, instead of `workers`.
    folder: the directory where each run is saved as it ends. A saved run is reused while its code,
        its task, the installed packages and the files and variables that it read are unchanged.
    progress: called with the fraction of the tasks that have finished.
    """

    _warm_up = staticmethod(compile_engine)
