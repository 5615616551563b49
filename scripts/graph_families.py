"""The problems that the graphs model is scored on. It trains on none of these generators."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from random import Random

import networkx as nx
import numpy as np
from scipy.spatial import Delaunay

import helpers
from helpers import Problem
from helpers.studies.depth.lookahead import cells
from helpers.tasks.forks import star
from helpers.tasks.sampling import ORDERS

Make = Callable[[Random], nx.Graph]
Sets = Iterator[tuple[str, list[Problem]]]
PAIRS = 10  # of a start and a goal, in each graph that is drawn


def _seed(rng: Random) -> int:
    return rng.getrandbits(32)


def roads(rng: Random, nodes: int) -> nx.Graph:
    """Random towns, joined by the sides of their Delaunay triangles, less each one's longest."""
    towns = np.random.default_rng(_seed(rng)).random((nodes, 2))
    sides, longest = nx.Graph(), []
    for a, b, c in Delaunay(towns).simplices.tolist():
        sides.add_edges_from(three := [(a, b), (b, c), (c, a)])
        longest.append(max(three, key=lambda side: np.linalg.norm(towns[side[0]] - towns[side[1]])))
    sides.remove_edges_from(longest)
    return sides


def barbell(rng: Random, nodes: int) -> nx.Graph:
    clique = rng.randint(3, min(100, nodes // 3))
    return nx.barbell_graph(clique, nodes - 2 * clique)


def small_world(rng: Random, nodes: int) -> nx.Graph:
    return nx.watts_strogatz_graph(nodes, 4, rng.choice([0.01, 0.1]), _seed(rng))


def hubs(rng: Random, nodes: int) -> nx.Graph:
    return nx.barabasi_albert_graph(nodes, rng.randint(1, 4), _seed(rng))


def one_way(rng: Random, nodes: int) -> nx.Graph:
    return nx.gnm_random_graph(nodes, rng.randint(2, 10) * nodes, _seed(rng), directed=True)


def one_way_torus(rng: Random) -> nx.Graph:
    rings = (nx.cycle_graph(rng.randint(5, 40), nx.DiGraph) for _ in range(2))
    return nx.cartesian_product(*rings)


def de_bruijn(rng: Random) -> nx.Graph:
    base, nodes = rng.choice([(2, 1024), (3, 729), (5, 625)])
    edges = ((n, (base * n + digit) % nodes) for n in range(nodes) for digit in range(base))
    return nx.DiGraph((a, b) for a, b in edges if a != b)


# These five were chosen before the model was designed, and first scored with its final weights.
SET_ASIDE: dict[str, Make] = {
    "hypercubes": lambda rng: nx.hypercube_graph(rng.randint(4, 10)),
    "one-way tori": one_way_torus,
    "rings of cliques": lambda rng: nx.ring_of_cliques(rng.randint(5, 60), rng.randint(3, 12)),
    "de Bruijn graphs": de_bruijn,
    "tournaments": lambda rng: nx.tournament.random_tournament(rng.randint(10, 150), _seed(rng)),
}
LARGE = {"roads": roads, "small worlds": small_world, "hubs": hubs, "one-way, random": one_way}


def random_pairs(name: str, make: Make, n: int) -> tuple[str, list[Problem]]:
    """Edges are shuffled, and the start is any node that can reach the goal."""
    rng, problems = Random(name), list[Problem]()
    while len(problems) < n:
        graph = make(rng).to_directed()
        edges = tuple(rng.sample(list(graph.edges), len(graph.edges)))
        for goal in rng.choices(list(graph), k=PAIRS):
            if starts := sorted(nx.ancestors(graph, goal)):
                problems.append(Problem.unchecked(edges, rng.choice(starts), goal))
    return name, problems[:n]


def forks(n: int) -> Sets:
    """Graphs whose shape tells nothing about the answer."""
    draws = {(cell.graphs, cell.distance): cell.draw for cell in cells(1002, 1003)}
    wanted = [
        *product(["2 arms"], [20, 60, 120, 500]),
        *product(["2 arms, extras", "5 arms"], [8, 19]),
        *product(["rival routes", "rival routes, closed"], [12, 16, 19, 500]),
    ]
    draws["8 arms", 20] = partial(star, arms=8, length=20)
    for kind, length in [*wanted, ("8 arms", 20)]:
        nodes = len(Problem(*draws[kind, length](Random(0))).children)
        sample = partial(helpers.sample, draws[kind, length], n // 3, nodes=nodes)
        yield (
            f"{kind}, {length} steps",
            [p for k, o in enumerate(ORDERS) for p in sample(order=o, seed=k)],
        )


def usual(n: int) -> Sets:
    for family in ("dag", "scc", "maze"):
        yield f"{family}, 128 nodes", helpers.sample(family, n, nodes=128)
    yield random_pairs("karate club", lambda rng: nx.karate_club_graph(), n)
    yield random_pairs("Les Misérables", lambda rng: nx.les_miserables_graph(), n)
    yield random_pairs("cycles", lambda rng: nx.cycle_graph(rng.randint(5, 400)), n)
    for name, make in {"barbells": barbell, "small worlds": small_world, "roads": roads}.items():
        yield random_pairs(f"{name}, 120 nodes", partial(make, nodes=120), n)


def large(nodes: int, n: int) -> Sets:
    for name, make in LARGE.items():
        yield random_pairs(f"{name}, {nodes:,} nodes", partial(make, nodes=nodes), n)


def set_aside(n: int) -> Sets:
    return (random_pairs(name, make, n) for name, make in SET_ASIDE.items())


def read_mazes(file: Path) -> list[Problem]:
    """One square maze a line: `#` is a wall, `S` the start and `G` the goal."""
    problems = []
    for line in file.read_text(encoding="utf-8").split():
        side = round(len(line) ** 0.5)
        cell = {divmod(index, side): mark for index, mark in enumerate(line)}
        grid = nx.grid_2d_graph(side, side)
        grid.remove_nodes_from(place for place, mark in cell.items() if mark == "#")
        problems.append(Problem(grid, *(divmod(line.index(mark), side) for mark in "SG")))
    return problems
