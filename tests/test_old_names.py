"""Programs and notebooks written against the first release's flat modules keep working."""

import importlib
import subprocess
import sys

import pytest
import torch

from helpers import old_names

# What docs/api.md promised, and what the released notebooks import.
USED = {
    "evaluation": "accuracy evaluate stored_evaluation reach",
    "files": "ROOT check_version example read_record sha256 write write_record",
    "graphs": "NoSuchProblem ORDERS arrange is_held_out sample",
    "interventions": "Edit Site intervene switch_off SITES HEAD_SITES",
    "measurements": "TARGETS edge_attention edge_steps patterns probe start_attention stream",
    "pairs": "MIN_GAP change_edge change_goal line_up pattern_distance population swap_edges",
    "parameters": "check settings",
    "patching": "patch roles sweep",
    "planner": "Planner load",
    "plots": "accuracy_by_length attention_grid checks circuit curves figure from_log graph "
    "heatmap learning_curves patch_figure plain sweep_summary",
    "problems": "Problem distances parse",
    "scrubbing": "donors fork_loss",
    "search": "measure",
    "stats": "UNDEFINED Check claim_record estimate",
    "training": "train",
    "views": "View",
}


@pytest.mark.parametrize("old", sorted({*old_names.MODULES, *USED}))
def test_an_old_module_has_its_names(old):
    module = importlib.import_module(f"helpers.{old}")
    assert module.__name__ == f"helpers.{old}"
    assert [name for name in USED.get(old, "").split() if not hasattr(module, name)] == []


def test_old_and_new_names_are_the_same_objects_in_a_fresh_python():
    code = (
        "import helpers.problems, pickle; from helpers import graphs;"
        "assert graphs.sample is helpers.sample and helpers.problems.Problem is helpers.Problem;"
        "assert pickle.loads(b'chelpers.problems\\nProblem\\n.') is helpers.Problem"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@torch.no_grad()
def test_what_the_released_notebooks_do_with_net_and_layout(own):
    batch = own.encode("0>1,0>2|2:0")
    own.model.enable_compatibility_mode(disable_warnings=True)
    logits, cache = own.run_with_cache(batch)
    _, keys, _ = own.net.active[2].project(cache["resid_pre", 2])
    torch.testing.assert_close(keys.transpose(1, 2), cache["k", 2], atol=1e-4, rtol=0)
    torch.testing.assert_close(own.net.read_out(cache["resid_post", 5]), logits, atol=1e-4, rtol=0)
    assert [own.vocab[i] for i in (batch.layout.step(2), own.layout.bare(2))] == [">2", "2"]
