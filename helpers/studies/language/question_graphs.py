"""The graphs behind questions of ProsQA's kind. `prosqa.draw` puts one into words.

Each has no cycles, and its sources are people. The person asked about reaches exactly one of two
candidates. A maker gives None when its draw has no such pair, and is then called again.
"""

from collections.abc import Callable
from itertools import pairwise, product
from random import Random

from helpers.tasks.problems import Edge, Node, children_of, distances, parents_of

# These follow the statistics of ProsQA's validation set.
NODES, NODES_SPREAD, FEWEST_NODES, MOST_NODES = 23, 2.5, 17, 28
MOST_RULES = 50
PROOF_STEPS = {3: 0.41, 4: 0.44, 5: 0.12, 6: 0.03}
PARENTS = {0: 0.025, 1: 0.43, 2: 0.31, 3: 0.16, 4: 0.055, 5: 0.02}  # a node with none is a person
# As in its paper, a new node keeps apart from the first person's nodes, the second's, or neither.
KEPT_APART = {0: 0.35, 1: 0.35, None: 0.3}

Graph = tuple[list[Edge], Node, Node, Node]  # the rules, the person, and the right and wrong noun
Maker = Callable[[Random, int, int], Graph | None]  # given the nodes, and the steps of the proof


def usual_nodes(rng: Random) -> int:
    return min(MOST_NODES, max(FEWEST_NODES, round(rng.gauss(NODES, NODES_SPREAD))))


def _grown(rng: Random, nodes: int) -> list[Edge]:
    """Nodes 0 and 1 are people. Each new node hangs from older ones, and deep ones more often."""
    depth, people, edges = [0, 0], [{0}, {1}], []
    for node in range(2, nodes):
        (count,) = rng.choices([*PARENTS], [*PARENTS.values()])
        (avoided,) = rng.choices([*KEPT_APART], [*KEPT_APART.values()])
        allowed = [old for old in range(node) if avoided not in people[old]]
        # Sorting by these draws picks in proportion to the weights, and never one twice.
        parents = sorted(allowed, key=lambda old: rng.expovariate(1 + 1.5 * depth[old]))[:count]
        edges += [(parent, node) for parent in parents]
        depth.append(1 + max((depth[parent] for parent in parents), default=-1))
        people.append(set().union(*(people[parent] for parent in parents)))
    return edges


def _reached(edges: list[Edge], person: Node, leaves_only: bool) -> dict[Node, int]:
    """The nouns that a person is, with their distances."""
    children = children_of(edges)
    reached = distances(children, person) if person in children else {}
    return {n: far for n, far in reached.items() if far and not (leaves_only and children[n])}


def anywhere(rng: Random, nodes: int, steps: int, leaves_only: bool = False) -> Graph | None:
    """The right noun belongs to the first person alone, and the wrong one to the second."""
    edges = _grown(rng, nodes)
    ours, theirs = _reached(edges, 0, leaves_only), _reached(edges, 1, leaves_only)
    right = [noun for noun in ours if noun not in theirs and ours[noun] == steps]
    wrong = [noun for noun in theirs if noun not in ours]
    return (edges, 0, rng.choice(right), rng.choice(wrong)) if right and wrong else None


def dead_ends(rng: Random, nodes: int, steps: int) -> Graph | None:
    """As in ProsQA, where no rule leads out of either candidate."""
    return anywhere(rng, nodes, steps, leaves_only=True)


def chains(rng: Random, nodes: int, steps: int) -> Graph:
    """One chain of rules for each of two people. The first goes on past the right noun."""
    ours = range(steps + 1 + rng.randint(1, 3))
    theirs = range(len(ours), max(nodes, len(ours) + 2))
    return [*pairwise(ours), *pairwise(theirs)], 0, steps, rng.choice(theirs[1:])


def twin(rng: Random, nodes: int, steps: int) -> Graph | None:
    """A graph in which only the direction of rules tells the candidates apart.

    The nodes of every proof are doubled, which gives two people and two candidates. At one depth
    they are copied four times, as a bridge from each person's half to each candidate's half:

        Tom -> a -> b -> right        Tom -> c <- d -> wrong
        Max -> e -> d -> wrong        Max -> f <- b -> right

    With direction ignored, exchanging the candidates' halves leaves the graph as it was. With
    direction, so does exchanging the people's halves too. So a measure must use both the direction
    and who is asked, or it gives the candidates equal scores.
    """
    edges = _grown(rng, max(nodes - 10, 8 + steps))  # a long proof is rare in a small graph
    leaves = [leaf for leaf, far in _reached(edges, 0, leaves_only=True).items() if far == steps]
    if not leaves:
        return None
    leaf, parents = rng.choice(leaves), parents_of(edges)
    ahead, behind = distances(children_of(edges), 0), distances(parents, leaf)
    # The person's twin reaches only the wrong noun, so someone else must be as near to both.
    if not any(node != 0 and not parents[node] and behind[node] <= steps for node in behind):
        return None
    bridge = rng.randint(1, steps - 2)
    past = {node: ahead[node] - bridge for node in ahead if node in behind}
    depths = [(past[a], past[b]) for a, b in edges if a in past and b in past]
    if any(later < earlier and later <= 0 <= earlier for earlier, later in depths):
        return None  # a proof that turned back could change halves

    def copy(node: Node, person: int, candidate: int) -> Node:
        if node not in past:
            return node
        return node, person if past[node] <= 0 else None, candidate if past[node] >= 0 else None

    rules = []
    for (a, b), person, candidate in product(edges, (0, 1), (0, 1)):
        rule = copy(a, person, candidate), copy(b, person, candidate)
        is_closed = person != candidate and past.get(a) == 0 and past.get(b, 0) > 0
        rules.append(rule[::-1] if is_closed else rule)
    rules = list(dict.fromkeys(rules))
    if len(children_of(rules)) > MOST_NODES or len(rules) > MOST_RULES:
        return None
    return rules, copy(0, 0, 0), copy(leaf, 0, 0), copy(leaf, 0, 1)
