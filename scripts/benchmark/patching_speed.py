"""The speed of patching, against plain TransformerLens hooks."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial

import torch
from torch import Tensor

from helpers import files
from helpers.analysis import pairs, patching
from helpers.analysis.interventions import Edit, Site, intervene
from helpers.interop.loading import load
from helpers.models.batches import CHUNK
from helpers.models.planner import Planner
from helpers.speed import fast
from scripts.benchmark.timing import Figures, best_times, peak_gigabytes


def _cold(work: Callable[[], object]) -> Callable[[], object]:
    """The same work, with nothing kept from earlier calls."""

    def forgetful() -> object:
        fast.forget()
        return work()

    return forgetful


def _plain_patches(planner: Planner, found: pairs.Pairs, sites: list[Site]) -> Tensor:
    """The last logits under each site's patch: a cached clean run, and then a hooked run a site.

    Rows go in chunks, which is the quickest way for TransformerLens too.
    """
    results = []
    for rows in torch.arange(len(found)).split(CHUNK):
        clean, corrupted = found.clean[rows], found.corrupted[rows]
        _, cache = planner.model.run_with_cache(clean.tokens, names_filter=[s.hook for s in sites])
        patched = []
        for site in sites:
            where = clean.real if site.where is None else site.where[rows]

            def patch(z: Tensor, hook: object, site: Site = site, where: Tensor = where) -> None:
                z[:, :, site.head][where] = cache[site.hook][:, :, site.head][where]  # noqa: B023

            logits = planner.model.run_with_hooks(corrupted.tokens, fwd_hooks=[(site.hook, patch)])
            patched.append(logits[torch.arange(len(rows)), corrupted.last])
        results.append(torch.stack(patched, 1))
    return torch.cat(results)


def _compare(peer: Callable[[], Tensor], ours: Callable[[], Tensor], rounds: int) -> Figures:
    theirs, cold, warm = best_times(peer, _cold(ours), ours, rounds=rounds)
    return {
        "plain hooks (ms)": 1e3 * theirs,
        "ours (ms)": 1e3 * warm,
        "ratio": theirs / warm,
        "ratio on unseen edge lists": theirs / cold,
        "largest difference": float((ours() - peer()).abs().max()),
    }


@torch.no_grad()
def query_edit(name: str, n: int = 240) -> Figures:
    """One head patched at the path's positions, with the goal changed, in `n` pairs."""
    planner = load(name)
    found = pairs.population(planner, pairs.change_goal, planner.task.main_family, n)
    site = Site("z", 1, found.clean.path, head=0)
    ours = partial(intervene, planner, found.corrupted, [Edit(site, found.clean)])
    return _compare(lambda: _plain_patches(planner, found, [site])[:, 0], ours, rounds=3)


@torch.no_grad()
def head_map(name: str, change: pairs.Change, n: int = 96) -> Figures:
    """Every head patched at every position, in `n` pairs."""
    planner = load(name)
    found = pairs.population(planner, change, planner.task.main_family, n).fixed()
    layers, heads = range(planner.config.layers), range(planner.config.heads)
    sites = [Site("z", layer, head=head) for layer in layers for head in heads]

    def peer() -> Tensor:
        recovered = found.recovered(_plain_patches(planner, found, sites))
        return (recovered * found.gap.sign()[:, None]).sum(0) / found.gap.abs().sum()

    def ours() -> Tensor:
        return patching.patch_heads(planner, found).effect.flatten()

    return _compare(peer, ours, rounds=2)


@torch.no_grad()
def patching_map(change: str) -> Figures:
    from transformer_lens.patching import get_act_patch_resid_pre

    planner, prompts = load("trees"), (files.example("tree"), files.example(f"tree, {change}"))
    pair = pairs.line_up(planner, [prompts]).fixed()

    def peer() -> torch.Tensor:
        _, cache = planner.model.run_with_cache(pair.clean.tokens)
        with redirect_stderr(io.StringIO()):  # its progress bar has no switch
            return get_act_patch_resid_pre(
                planner.model,
                pair.corrupted.tokens,
                cache,
                lambda logits: (pair.recovered(logits[:, -1]) / pair.gap)[0],
            )

    theirs, ours = best_times(peer, _cold(lambda: patching.patch(planner, *prompts)), rounds=3)
    error = (peer() - patching.patch(planner, *prompts).effect).abs().max()
    return {
        "ours (ms)": 1e3 * ours,
        "get_act_patch_resid_pre (ms)": 1e3 * theirs,
        "ratio": theirs / ours,
        "largest difference": float(error),
    }


def many_pairs(n: int) -> Figures:
    planner, began = load("trees"), time.perf_counter()
    found = pairs.population(planner, pairs.change_goal, "deep", n)
    patching.sweep(planner, found, patching.roles(found))
    return {"seconds": time.perf_counter() - began, "peak memory (GB)": peak_gigabytes()}
