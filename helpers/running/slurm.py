"""Jobs on a Slurm cluster, through submitit."""

import io
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path

Options = Mapping[str, str | bool]  # for sbatch; True is an option that takes no value
DEFAULTS: Options = {"time": "120", "cpus-per-task": "2"}
REQUEUES = 10  # so that a job that can never finish in its time does not return for ever


def read_options(words: Sequence[str]) -> Options:
    """sbatch's options from the command line. sbatch itself checks them.

    >>> read_options(["--time=1:30:00", "cpus_per_task=4", "exclusive"])
    {'time': '1:30:00', 'cpus-per-task': '4', 'exclusive': True}
    """
    options: dict[str, str | bool] = {}
    for word in words:
        name, has_value, value = word.lstrip("-").partition("=")
        options[name.replace("_", "-")] = value if has_value else True
    return options


def _queued(job_id: str) -> bool:
    """Ask squeue: on a cluster without accounting, submitit waits for ever on a killed job."""
    answer = subprocess.run(["squeue", "-h", "-j", job_id], capture_output=True, text=True)
    return "Invalid job id" not in answer.stderr if answer.returncode else bool(answer.stdout)


def _wait(job_id: str) -> None:
    """The longer that it has taken, the less often the scheduler is asked."""
    began = time.monotonic()
    while _queued(job_id):
        time.sleep(min(10, 0.5 + (time.monotonic() - began) / 20))


def run(jobs: Sequence[Callable[[], object]], name: str, logs: Path, options: Options) -> None:
    """Submit the jobs as one array, and wait. One that runs out of time is started again."""
    try:
        import submitit
    except ImportError:
        raise ValueError(
            "The slurm executor needs submitit: run `pip install '.[slurm]'` in the checkout."
        ) from None
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=REQUEUES)
    except RuntimeError:
        raise ValueError("Slurm's srun is not on the PATH. Use a login node, or 'local'.") from None
    executor.update_parameters(
        job_name=name,
        # sbatch gets the limit in `options`, in any of its formats. submitit only compares this
        # number with the time used, and 0 makes it count every warning signal as a time-out.
        time=0,
        signal_delay_s=30,  # enough, since training saves as it goes
        additional_parameters={**DEFAULTS, **options},
        setup=["export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK"],
    )
    resumable = [submitit.helpers.FunctionSequence() for _ in jobs]  # a plain function is not
    for sequence, job in zip(resumable, jobs, strict=True):
        sequence.add(job)
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints the refusal before it raises it
            submitted = executor.submit_array(resumable)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        reason = "; ".join(str(error).splitlines())
        raise ValueError(f"Slurm refused the jobs ({reason}). Check the --slurm options.") from None
    print(f"Submitted {len(submitted)} jobs; their logs are in {logs}.", flush=True)
    try:
        _wait(submitted[0].job_id.partition("_")[0])
    except BaseException:
        for queued in submitted:
            queued.cancel(check=False)
        raise
