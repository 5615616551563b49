"""The looped model's checkpoints, which hold its tied weights."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from helpers.inputs.formats import EDGE_LIST
from helpers.inputs.vocabularies import usual_vocab
from helpers.storage import checkpoints
from helpers.storage.checkpoints import Info, Stored
from helpers.studies.looped.model import Design, Looped
from helpers.studies.looped.task import GRAPHS

if TYPE_CHECKING:
    from helpers.studies.looped.planner import LoopedPlanner


def save_looped(
    path: Path,
    net: Looped,
    nodes: int,
    edges: int,
    notes: Info,
    optimiser: Mapping[str, Tensor] | None = None,
) -> None:
    """With the size of graph that it is expanded for by default."""
    config = {"task": GRAPHS.name, "nodes": nodes, "edges": edges, "looped": asdict(net.design)}
    about = {"config": config, "vocab": usual_vocab(EDGE_LIST, nodes)}
    checkpoints.write(path, net.state_dict(), about, notes, optimiser)


def read_looped(stored: Stored) -> Looped:
    with torch.device("meta"):
        net = Looped(Design(**stored.info["config"]["looped"]))
    net.load_state_dict(stored.weights, assign=True)
    return net


def check(stored: Stored) -> None:
    read_looped(stored)


def load(stored: Stored, path: Path, stated: Mapping[str, Any]) -> "LoopedPlanner":
    from helpers.studies.looped.planner import LoopedPlanner

    size = stored.info["config"]["nodes"], stored.info["config"]["edges"]
    as_stored = LoopedPlanner(read_looped(stored), *size, stored.info, path)
    return as_stored.resized(stated["loops"], stated["nodes"], stated["edges"])
