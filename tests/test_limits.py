"""Past a limit, a call is refused at once. Below it, memory stays near the size of the result."""

import subprocess
import sys

import pytest
import torch

import helpers
from helpers.inputs.limits import require_memory

CAPPED = """
import resource, psutil, pytest, torch, helpers
from dataclasses import replace
from helpers.analysis.interventions import Edit, Site, activations, intervene
from helpers.models.planner import Planner
from helpers.models.transformer import Transformer

planner = Planner(Transformer.random(replace(helpers.load("trees").config, layers=2), 0))
batch = planner.encode(planner.sample("deep", 100))[list(range(100)) * 100]
planner.run(batch[:100])
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**31, -1))
resource.setrlimit(resource.RLIMIT_CPU, (600, 600))

for call in (
    lambda: planner.run_with_cache(batch),
    lambda: planner.run_with_cache(batch, names_filter=lambda name: "mlp" in name),
    lambda: planner.run(batch, [("hook_embed", lambda x, hook: x)]),
    lambda: intervene(planner, batch, grad=True),
    lambda: activations(planner, batch[list(range(10_000)) * 9], "pattern"),
    lambda: helpers.train("trees", "smoke", width=4096),
    lambda: helpers.sample("scc", 900_000),
):
    with pytest.raises(ValueError, match=r"would take about [0-9.,]+ GB"):
        call()

peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = peak()
batch = batch[:800]  # enough to tell: run whole, they take over 400 MB
intervene(planner, batch, [Edit(Site("attn_out", 1, batch.path), "mean")])
logits = planner.run(batch)
print(peak() - before, logits.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_many_rows_under_a_cap_on_memory_and_time(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    grown, result = map(int, done.stdout.split())
    assert grown < result + 150e6 and not list(tmp_path.iterdir())


def test_requests_without_end_are_refused(tmp_path):
    for call, message in (
        (
            lambda: helpers.train("scc", "smoke", nodes=6, edges=30, checkpoint=tmp_path / "m"),
            "edges",
        ),
        (lambda: helpers.sample("scc", 1, edges=240), "fewer edges"),
        (lambda: helpers.sample("scc", 1, nodes=999, edges=600_000), "999 to 200000"),
        (lambda: helpers.sample("scc", 1, nodes=100, edges=1000, lengths=[50]), "no paths"),
        (lambda: helpers.sample("deep", 10**12), "limit is 1,000,000"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_torchs_own_cache_counts_as_free_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1e9, 16e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2e9)
    require_memory(8.9e9, "This", "", torch.device("cuda"))
    with pytest.raises(ValueError, match="9.0 GB is free"):
        require_memory(9.1e9, "This", "", torch.device("cuda"))
