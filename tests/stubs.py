"""A copy of the package with tiny notebooks, for tests of how notebooks are run."""

import os
import shutil
import signal
import subprocess
import sys
import time

import jupytext
import psutil

from helpers import cli, files
from helpers.running import notebooks

MAIN = "import sys; from helpers.cli import main; sys.exit(main())"
HEAD = """\
# %% tags=["parameters"]
out = "results"
{parameters}

# %% tags=["figures"]
import json, os, pathlib, time
out = pathlib.Path(out)

def hang():
    (out / "kernel").write_text(str(os.getpid()))
    (out / "hanging").touch()
    while True:
        time.sleep(1)

"""


class Checkout:
    """It stands in for the real one in this process, and in those that `start` starts."""

    def __init__(self, root, monkeypatch):
        self.root, self.started = root, []
        shutil.copytree(files.PACKAGE, root / "helpers")
        shutil.copytree(files.ROOT / "data" / "sweeps", root / "data" / "sweeps")
        (root / "notebooks").mkdir()
        monkeypatch.setattr(files, "ROOT", root)
        monkeypatch.chdir(root)
        for name in notebooks.EVERY:
            self.notebook(name, "")

    def notebook(self, name, cells, parameters=()):
        """The cells are in percent format, and may use `out` and `hang()`."""
        text = HEAD.format(parameters="\n".join(f"{name} = None" for name in parameters)) + cells
        (self.root / "notebooks" / f"{name}.py").write_text(text)
        stored = jupytext.reads(text, "py:percent")
        stored.metadata = notebooks.METADATA
        jupytext.write(stored, self.root / "notebooks" / f"{name}.ipynb", fmt="ipynb")
        (self.root / "notebooks" / f"{name}.py").touch()

    def start(self, *arguments):
        process = psutil.Popen(
            [sys.executable, "-c", MAIN, *arguments],
            cwd=self.root,
            env=os.environ | {"PYTHONPATH": str(self.root)},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            # A script's background job inherits SIGINT as ignored; a user's terminal does not.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        self.started.append(process)
        return process

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.communicate()


def command(*arguments):
    """The command in this process, which has imported torch already. It gives the exit status."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return cli.main(arguments)
    finally:
        signal.signal(signal.SIGTERM, handler)


def finish(process):
    printed = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def hanging_kernel(process, folder):
    """Wait until a notebook that writes to the folder has called `hang()`."""
    deadline = time.monotonic() + 120
    while not (folder / "hanging").exists():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    (folder / "hanging").unlink()
    return psutil.Process(int((folder / "kernel").read_text()))


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_end(processes):
    deadline = time.monotonic() + 60
    while not all(map(_has_ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return all(map(_has_ended, processes))
