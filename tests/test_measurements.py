"""The measurements behind the verdicts, on cases whose answers are known."""

import itertools

import pytest
import torch

from helpers.analysis import pairs
from helpers.analysis.measurements import edge_attention, edge_steps
from helpers.studies.circuits.probes import probe


@pytest.mark.parametrize("answers", [1, 2])
def test_a_probe_reads_what_is_planted_and_nothing_else(answers):
    generator = torch.Generator().manual_seed(0)
    labels = torch.rand(900, 16, generator=generator).argsort(1)[:, :answers]
    codes, noise = (torch.randn(rows, 64, generator=generator) for rows in (16, 900))
    assert probe(codes[labels].sum(1) + 0.1 * noise, labels, 300).all()
    assert probe(noise, labels, 300).float().mean() < 2 / 16


def test_a_probe_is_scored_on_graphs_that_it_was_not_fitted_on():
    features, labels = torch.eye(4).repeat(10, 1), torch.arange(4).repeat(10)
    labels[-4:] = labels[-4:].roll(1)
    assert probe(features, labels, 8).tolist() == [True] * 4 + [False] * 4


def test_edge_attention_is_a_plain_loop_over_edges(trees):
    problems = trees.sample("deep", 3, lengths=[6])
    batch = trees.encode_prompts(problems)
    seen = torch.rand(3, 1, 1, 48, 48, generator=torch.Generator().manual_seed(0))
    above = edge_steps(batch)
    ours = edge_attention(seen, batch.part("target"), above == 1, (above > 1) | (above == -1))
    for row, problem in enumerate(problems):
        found = []
        for i, (source, _) in enumerate(problem.edges):
            mass = [float(seen[row, 0, 0, 3 * i + 1, 3 * j : 3 * j + 3].sum()) for j in range(i)]
            related = [m for m, edge in zip(mass, problem.edges, strict=False) if edge[1] == source]
            others = [m for m, edge in zip(mass, problem.edges, strict=False) if edge[1] != source]
            if related and others:
                found.append((sum(related), len(related) * sum(others) / len(others)))
        torch.testing.assert_close(ours[:, row, 0, 0], torch.tensor(found).mean(0))


def test_a_pair_flips_only_if_it_was_right_before_and_is_the_other_way_after(trees):
    batch = trees.encode_prompts(["0>1,0>2|1:0"] * 9)
    clean, corrupted, neither = 0, 1, 2
    before, after = torch.tensor(list(itertools.product((clean, corrupted, neither), repeat=2))).T
    unpatched = torch.stack([torch.eye(35)[[clean] * 9], torch.eye(35)[before]], 1)
    found = pairs.Pairs(None, batch, batch, torch.tensor([[clean, corrupted]] * 9)).fixed(unpatched)
    flipped = found.flipped(torch.eye(35)[after])
    assert flipped.sum() == 1 and (before[flipped], after[flipped]) == (corrupted, clean)
