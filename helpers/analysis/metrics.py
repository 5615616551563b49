"""What a patch is scored by, and the scale on which a sweep's scores become effects."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_leaves

Logits = Float[Tensor, "row vocab"]


class Fork(NamedTuple):
    """What a metric may compare some logits with."""

    right: Int[Tensor, " row"]  # the token of the clean problem's step
    wrong: Int[Tensor, " row"]  # and of the corrupted one's
    clean: Logits  # of the clean run


Metric = Callable[[Logits, Fork], Float[Tensor, " row"]]


def _of(values: Logits, tokens: Int[Tensor, " row"]) -> Tensor:
    return values.gather(1, tokens[:, None])[:, 0]


def logit_diff(logits: Logits, fork: Fork) -> Tensor:
    return _of(logits, fork.right) - _of(logits, fork.wrong)


def log_prob(logits: Logits, fork: Fork) -> Tensor:
    """Unlike the logit difference, it falls when a third token gains on the right one."""
    return _of(logits.log_softmax(-1), fork.right)


def prob(logits: Logits, fork: Fork) -> Tensor:
    return log_prob(logits, fork).exp()


def kl(logits: Logits, fork: Fork) -> Tensor:
    """The divergence from the clean run's distribution, negated so that more is nearer."""
    clean = fork.clean.log_softmax(-1)
    return (clean.exp() * (logits.log_softmax(-1) - clean)).sum(-1)


METRICS: dict[str, Metric] = {
    metric.__name__: metric for metric in (logit_diff, log_prob, prob, kl)
}


def name_of(metric: Metric) -> str:
    return getattr(metric, "__name__", "metric")


class Scale(NamedTuple):
    metric: Metric
    pairs: Any = None  # with their logits as they were in the sweep; None is as they are now


class Recovered(Tensor):
    """A sweep's result. It keeps its `scale`, and so does whatever is cut or computed from it."""

    scale = Scale(logit_diff)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        scales = [x.scale for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        for made in tree_leaves(result):
            if isinstance(made, cls) and scales:
                made.scale = scales[0] if len(set(scales)) == 1 else Scale(scales[0].metric)
        return result

    # Printed or saved, it is a plain tensor.

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()
