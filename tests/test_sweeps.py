"""Sweeps on stub notebooks: kills, reuse of weights, and Slurm through stand-in commands."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest
from stubs import Checkout, all_end, command, finish, hanging_kernel

from helpers import drawing, files
from helpers.running import grids, slurm, sweep, sweep_run, sweep_table
from helpers.storage import checkpoints

RELEASED_STATE = Path(__file__).with_name("version-1.state.safetensors")  # 8 of TINY's 12 steps
TINY = "preset: smoke\nlayers: 2\nwidth: 8\nevaluation_size: 1\n"
HANG = """\
# %%
if (out / "hang").exists():
    (out / "hang").unlink()
    hang()
"""
TRAIN = f"""{HANG}\
import helpers
helpers.train("trees", "smoke", checkpoint=checkpoint, seed=seed, layers=2, width=8);
"""
CLAIMS = """\
# %%
(out / "claims.json").write_text(json.dumps([{"id": "C1", "verdict": f"tested on {n}"}]))
(out / "circuit.json").write_text(json.dumps({"format_version": 1, "trees": {}}))
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    made = Checkout(tmp_path, monkeypatch)
    made.notebook("train-trees", TRAIN, ["checkpoint", "seed"])
    made.notebook("claims", CLAIMS, ["n"])
    yield made
    made.close()


def grid(root, text):
    """Write g.yaml, and give the folders of its runs."""
    (root / "g.yaml").write_text(TINY + text)
    return [root / "results" / "sweeps" / "g" / name for name in grids.read(root / "g.yaml")]


def test_ctrl_c_ends_every_process_and_starts_no_more(checkout):
    first, second = grid(checkout.root, "seed: [0, 1]")
    files.write(first / "hang", "")
    process = checkout.start("sweep", "g.yaml", "--workers", "1")
    kernel = hanging_kernel(process, first)
    with pytest.raises(ValueError, match="Another run is writing"):
        sweep.sweep(checkout.root / "g.yaml", first.parent)
    family = process.children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process).returncode == 130
    assert kernel in family and all_end(family)
    assert not second.exists() and not (first / "error.txt").exists()


def test_a_killed_kernel_fails_its_own_run_alone(checkout, capfd):
    killed, spared = grid(checkout.root, "seed: [0, 1]")
    checkout.notebook("train-trees", "# %%\nif seed == 0: os.kill(os.getpid(), 9)", ["seed"])
    files.write(spared / sweep_run.MODEL, RELEASED_STATE.read_bytes())
    assert command("sweep", "g.yaml", "--workers", "1") == 1
    assert "Traceback" not in capfd.readouterr().err
    assert "lost its kernel" in (killed / "error.txt").read_text()
    assert (killed / "train-trees.running.ipynb").exists()
    assert list(pd.read_csv(killed.with_name("results.csv"))["status"]) == ["failed", "done"]
    assert not (spared / "error.txt").exists()


def test_runs_that_differ_in_sample_size_share_one_training_even_a_released_one(
    checkout, one_kernel
):
    (released,) = grid(checkout.root, "n: 8")
    files.write(released / sweep_run.STATE, RELEASED_STATE.read_bytes())
    first, second = grid(checkout.root, "n: [9, 10]")
    assert command("sweep", "g.yaml") == 0
    assert "Resuming from step 8" in (first / "log.txt").read_text()
    assert "Training" not in (second / "log.txt").read_text()
    assert files.sha256(first / sweep_run.MODEL) == files.sha256(second / sweep_run.MODEL)
    table = pd.read_csv(first.with_name("results.csv"))
    assert list(table["C1"]) == ["tested on 9", "tested on 10"]

    # A finished run is not started again, and a larger evaluation is not taken for a smaller.

    grid(checkout.root, "n: 9")
    assert list(sweep.sweep(checkout.root / "g.yaml", first.parent)["status"]) == ["done"]
    assert (first / "log.txt").read_text().count("Resuming") == 1
    (run,) = grids.read(checkout.root / "g.yaml").values()
    for size in (1, 2):
        folder = checkout.root / str(size)
        sweep_run.adopt_weights(run | {"evaluation_size": size}, folder, [released, first])
        assert (folder / sweep_run.MODEL).exists() and (folder / sweep_run.EVALUATION).exists() == (
            size == 1
        )


def test_damaged_or_different_weights_are_not_reused(tmp_path):
    grid(tmp_path, "")
    (run,) = grids.read(tmp_path / "g.yaml").values()
    files.write(tmp_path / "old" / sweep_run.MODEL, "not a checkpoint")
    files.write(tmp_path / "old" / sweep_run.STATE, RELEASED_STATE.read_bytes())
    sweep_run.adopt_weights(run | {"seed": 1}, tmp_path / "other", [tmp_path / "old"])
    assert not (tmp_path / "other").exists()
    sweep_run.adopt_weights(run, tmp_path / "same", [tmp_path / "old"])
    assert [path.name for path in (tmp_path / "same").iterdir()] == [sweep_run.STATE]
    assert checkpoints.read_stored(tmp_path / "same" / sweep_run.STATE).info["step"] == 8


def test_an_earlier_summary_does_not_outlive_its_table(tmp_path):
    files.write(tmp_path / "summary.png", "of another grid")
    table = sweep_table.summarise({tmp_path / "failed": grids.DEFAULTS}, tmp_path)
    assert list(table["status"]) == ["failed"] and not (tmp_path / "summary.png").exists()


def test_rows_of_version_1_stand_beside_new_ones():
    old = {"run": "old", "status": "done", "accuracy deep shuffled": 99.0, "C1": "supported"}
    claim = {"id": "C1", "verdict": "supported", "causal": "partly", "version": 2}
    new = {"run": "new", "status": "done"} | sweep_table.verdict_columns([claim])
    table = pd.DataFrame([old, new]).convert_dtypes()
    assert (
        list(drawing.summaries.claims_versions(table)) == [1, 2]
        and table["causal C1"][1] == "partly"
    )
    assert "version 1" in drawing.sweep_summary(pd.DataFrame([old])).axes[1].get_xlabel()
    names = [text.get_text() for text in drawing.sweep_summary(table).axes[0].get_yticklabels()]
    assert names[0].endswith("(version 1)") and names[1].endswith("(version 2)")


def stand_ins(folder, **scripts):
    """Slurm's commands as shell scripts that run in the folder. Gives a PATH that finds them."""
    for name, script in ({"srun": "", "scancel": "", "sacct": ""} | scripts).items():
        files.write(folder / name, f'#!/bin/sh\ncd "{folder}"\n{script}\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_a_refusal_by_sbatch_is_one_line_and_options_reach_it_as_given(
    tmp_path, monkeypatch, capfd
):
    refusal = 'cp "$1" script; echo "sbatch: no such partition\nsbatch: failed" >&2; exit 1'
    monkeypatch.setenv("PATH", stand_ins(tmp_path, sbatch=refusal))
    options = slurm.read_options(["exclusive", "time=1-12:00", "cpus_per_task=4", "comment=a=b"])
    with pytest.raises(ValueError, match="no such partition; sbatch: failed"):
        slurm.run([os.getpid], "g", tmp_path / "logs", options)
    assert capfd.readouterr() == ("", "")
    script = (tmp_path / "script").read_text()
    for option in ("exclusive", "time=1-12:00", "cpus-per-task=4", "comment=a=b"):
        assert f"#SBATCH --{option}\n" in script
        assert script.count(f"#SBATCH --{option.partition('=')[0]}") == 1


def test_a_job_that_slurm_ends_leaves_a_reason(tmp_path, monkeypatch):
    commands = {"sbatch": "echo Submitted batch job 7", "squeue": ""}
    monkeypatch.setenv("PATH", stand_ins(tmp_path / "bin", **commands))
    (folder,) = grid(tmp_path, "")
    files.write(folder / "error.txt", "of an earlier try")
    assert list(sweep.sweep(tmp_path / "g.yaml", folder.parent, "slurm")["status"]) == ["failed"]
    assert "Slurm ended the job" in (folder / "error.txt").read_text()


def test_at_the_time_limit_a_job_is_requeued_and_runs_its_notebooks_again(checkout, monkeypatch):
    """That a training then resumes is tested above."""
    (folder,) = grid(checkout.root, "")
    finished = f"import shutil; shutil.copy({str(RELEASED_STATE)!r}, checkpoint)"
    checkout.notebook("train-trees", HANG + finished, ["checkpoint"])
    files.write(folder / "hang", "")
    job = f'"{sys.executable}" -m submitit.core._submit "{folder.with_name("slurm")}"'
    node = f"""export SUBMITIT_EXECUTOR=slurm SLURM_JOB_ID=7
        {job} & echo $! > pid; wait
        test -e requeued && {job}
        rm queue"""
    commands = checkout.root / "bin"
    path = stand_ins(
        commands,
        sbatch=f"echo 7 > queue; ({node}) > log 2>&1 &\necho Submitted batch job 7",
        squeue="cat queue 2> /dev/null; true",
        scontrol='echo "$@" > requeued',
    )
    monkeypatch.setenv("PATH", path)
    monkeypatch.setenv("PYTHONPATH", str(checkout.root))

    def warn_of_the_time_limit():
        kernel = hanging_kernel(None, folder)
        first = psutil.Process(int((commands / "pid").read_text()))
        for member in (*first.children(recursive=True), first):  # Slurm warns them all
            member.send_signal(signal.SIGUSR2)
        return kernel

    with ThreadPoolExecutor() as scheduler:
        warned = scheduler.submit(warn_of_the_time_limit)
        status = command("sweep", "g.yaml", "--executor", "slurm", "--slurm", "time=0:30:00")
    assert status == 0, (commands / "log").read_text()
    kernel = warned.result()
    assert (commands / "requeued").read_text() == "requeue 7\n" and all_end([kernel])
    assert list(pd.read_csv(folder.with_name("results.csv"))["status"]) == ["done"]
    assert "Traceback" not in (commands / "log").read_text()
