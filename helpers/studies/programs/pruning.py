"""Holding a program to a number of terms, by making each term pay for its place."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

TINY = 0.04  # a smaller weight counts as none
FIRST_PRICE = 1e-4
RANGE = 25  # over the whole of a pruning, the price can change by e to this power


class Budget:
    """Between two steps, the loss pays a price on the logarithm of each weight's size.

    A term then lives only if the others cannot make up for it, whatever its scale. The price rises
    while there are more terms than a schedule allows. At the end, those that died stay at zero.
    """

    def __init__(self, weights: Sequence[Tensor], terms: int, first: int, last: int) -> None:
        self.weights, self.terms, self.first, self.last = weights, terms, first, last
        self.alive = [torch.ones_like(weight) for weight in weights]
        self.counted = [torch.ones_like(weight) for weight in weights]
        self.price = FIRST_PRICE
        self.at_first = 0

    def sizes(self) -> Tensor:
        pairs = zip(self.weights, self.counted, strict=True)
        return torch.cat([(weight * counted).flatten() for weight, counted in pairs]).abs()

    def cost(self, step: int) -> Tensor | float:
        """What to add to the loss. Call it once a step."""
        if not self.first <= step < self.last:
            return 0.0
        sizes = self.sizes()
        count = int((sizes > TINY).sum())
        self.at_first = self.at_first or count
        # The schedule ends early, since weights take some steps to follow the price.
        done = min(1, (step - self.first) / (0.85 * (self.last - self.first)))
        allowed = self.at_first ** (1 - done) * self.terms**done
        change = RANGE / (self.last - self.first)
        self.price *= math.exp(change if count > max(allowed, self.terms) else -change)
        return self.price * (sizes + TINY).log().sum() if count > self.terms else 0.0

    @torch.no_grad()
    def hold(self, step: int) -> None:
        if step == self.last:
            too_many = self.sizes().sort(descending=True).values[self.terms :]
            least = max([TINY, *too_many[:1].tolist()])
            for weight, alive, counted in zip(self.weights, self.alive, self.counted, strict=True):
                alive *= (weight.abs() > least) | (counted == 0)
        for weight, alive in zip(self.weights, self.alive, strict=True):
            weight *= alive
