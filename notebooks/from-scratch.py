# %% tags=["setup"]
# Does nothing locally. On Colab it installs TransformerLens, and keeps what Colab already has.
import subprocess
import sys
from importlib import metadata

if "google.colab" in sys.modules:
    kept = [f"{name}=={metadata.version(name)}" for name in ("torch", "numpy")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "transformer-lens>=4.5,<5", *kept], check=True)

# %% [markdown]
# # How does a transformer find a path? The whole paper on one page
#
# We train a tiny transformer to find the way through a tree, and then catch it **searching backward
# from the goal**. This page imports nothing of ours, and runs in a minute or two. Each exercise has
# a check and a folded solution, and nothing later depends on it. The recipe was tuned on seeds 0 to
# 4, and then found the search with each of seeds 5 to 9.

# %% tags=["parameters"]
seed = 0
steps = 1750

# %%
import random

import matplotlib.pyplot as plt
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

rng = random.Random(seed)


def check(answer, is_right):
    """Marks an exercise. An unfinished one gives `...`."""
    print("Not tried yet." if answer is ... else "Right." if is_right(answer) else "Not right yet.")


# %% [markdown]
# ## The task
#
# A prompt lists a tree's edges, then the goal, and then the start. The answer is the path:
#
#     0>1,0>2,2>3|3:0   is answered with   >2>3,
#
# Our trees have two equal arms, so their shape cannot tell which arm ends at the goal. We call the
# root, where the model has to choose, the **fork**. One tree in eight is held out for testing.

# %%
NODES = 7
VOCAB = [",", "|", ":", *(f"{n}" for n in range(NODES)), *(f">{n}" for n in range(NODES))]


def tree(arm):
    """Edges, the goal, and the path to it. Spare nodes hang anywhere but under the goal."""
    names = rng.sample(range(NODES), NODES)
    path, decoy = names[: arm + 1], [names[0], *names[arm + 1 : 2 * arm + 1]]
    edges = [(nodes[k], nodes[k + 1]) for nodes in (path, decoy) for k in range(arm)]
    for spare in range(2 * arm + 1, NODES):
        parent = rng.choice([node for node in names[:spare] if node != path[-1]])
        edges.append((parent, names[spare]))
    rng.shuffle(edges)
    return edges, path[-1], path


example = tree(3)
example

# %% [markdown]
# The model gets that as tokens. An edge is three of them: its source, its target and a comma.


# %%
def draw(task, arm, held_out):
    while True:
        edges, goal, path = task(arm)
        if (hash(tuple(sorted(edges))) % 8 == 0) == held_out:
            return edges, goal, path


def tokens_of(edges, goal, path):
    text = [symbol for source, target in edges for symbol in (f"{source}", f">{target}", ",")]
    text[-1:] = ["|", f"{goal}", ":", f"{path[0]}", *(f">{node}" for node in path[1:]), ","]
    return [VOCAB.index(symbol) for symbol in text]


GOAL = 3 * (NODES - 1)  # the goal's position, after three tokens for each edge
FORK = GOAL + 2  # the start's position, where the first step is chosen
"".join(VOCAB[token] for token in tokens_of(*example))

# %% [markdown]
# ### Exercise 1: search backward by hand
#
# In a tree every node has one parent, so there is only one way back from the goal. Write it.
#
# <details><summary>Solution</summary>
#
# ```python
# def path_back(edges, goal):
#     parent = {target: source for source, target in edges}
#     return [*path_back(edges, parent[goal]), goal] if goal in parent else [goal]
# ```
# </details>


# %% tags=["exercise"]
def path_back(edges, goal):
    return ...  # the path, from the root to the goal


# %%
edges, goal, path = tree(3)
check(path_back(edges, goal), lambda answer: answer == path)

# %% [markdown]
# ## The model, and its training
#
# The model has three layers, each with one attention head and an MLP. Its only loss is on the next
# token of the answer. Two things make it learn in a minute.
#
# - **It grows.** It begins with one layer and arms of one edge, and twice gains a layer and an
#   edge. That also favours a tidy search of one edge a layer, so it is not the only one possible.
# - **Muon** trains its matrices: an optimiser that takes equal steps in all of a gradient's main
#   directions.


# %%
def new_model():
    torch.manual_seed(seed)
    sizes = {"n_layers": 3, "n_heads": 1, "d_model": 64, "d_head": 64, "d_mlp": 128}
    config = TransformerBridgeConfig(
        **sizes, n_ctx=FORK + 5, d_vocab=len(VOCAB), act_fn="gelu", device="cpu"
    )
    model = TransformerBridge.boot_native(config)
    # Positions begin as waves, from which "the token before mine" is easy to learn.
    angles = torch.arange(config.n_ctx)[:, None] * torch.linspace(0.05, 1.6, 32)
    weights = model.state_dict()
    weights["pos_embed.weight"].copy_(0.2 * torch.cat([angles.sin(), angles.cos()], 1))
    weights["embed.weight"].normal_(0, 0.3)
    for name, weight in weights.items():
        if name.startswith(("blocks", "unembed")) and weight.ndim == 2:
            weight.normal_(0, 0.02 if name.endswith((".o.weight", ".out.weight")) else 0.07)
    return model


# %%
@torch.no_grad()
def muon_step(matrix, momentum, rate):
    momentum.lerp_(matrix.grad, 0.05)
    step = matrix.grad.lerp(momentum, 0.95)
    step /= step.norm() + 1e-7
    for _ in range(5):  # each round moves every singular value toward 1
        square = step.T @ step
        step = 3.4445 * step + step @ (2.0315 * square @ square - 4.775 * square)
    matrix -= rate * (0.2 * max(matrix.shape) ** 0.5 * step + 0.05 * matrix)


# %%
def train(model, task):
    weights = dict(model.original_model.named_parameters())
    momenta = {w: torch.zeros_like(w) for n, w in weights.items() if w.ndim == 2 and "layers" in n}
    adam = torch.optim.AdamW([weight for weight in weights.values() if weight not in momenta])
    for step in range(steps):
        layers = 1 + (step >= 0.1 * steps) + (step >= 0.45 * steps)
        arms = rng.choices([*range(1, layers + 1), layers], k=48)
        rows = [torch.tensor(tokens_of(*draw(task, arm, held_out=False))) for arm in arms]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)

        stream = model(tokens[:, :-1].clamp(min=0), stop_at_layer=layers)
        logits = model.unembed(model.ln_final(stream[:, FORK:]))
        loss = torch.nn.functional.cross_entropy(logits.mT, tokens[:, FORK + 1 :])
        model.original_model.zero_grad()
        loss.backward()

        rate = 0.005 * min(1, (step + 1) / 50, 4 * (1 - step / steps))
        adam.param_groups[0]["lr"] = rate
        adam.step()
        for matrix, momentum in momenta.items():
            if matrix.grad is not None:
                muon_step(matrix, momentum, rate)
        if (step + 1) % 250 == 0:
            print(f"step {step + 1}, {layers} layers: loss {loss:.3f}")
    return model.eval().requires_grad_(False)


model = train(new_model(), tree)

# %% [markdown]
# We test it on the hardest trees, with arms of three edges. A guess at the fork gets half of them.

# %%
problems = [draw(tree, 3, held_out=True) for _ in range(500)]
tokens = torch.tensor([tokens_of(*problem) for problem in problems])
logits, cache = model.run_with_cache(tokens)
right = (logits[:, FORK:-1].argmax(-1) == tokens[:, FORK + 1 :]).all(1).float().mean()
print(f"The whole path is right in {right:.1%} of {len(problems)} held-out trees.")

# %% [markdown]
# ## Where does it look?
#
# The cache holds every activation of that run. A layer's **attention pattern** says how much each
# token reads from each earlier one. Here is what the fork reads, in the first test tree.

# %%
labels = [VOCAB[token] for token in tokens[0, : FORK + 1]]


def show(grid, title, key):
    _, ax = plt.subplots(figsize=(9, 2), layout="constrained")
    plt.colorbar(ax.imshow(grid.numpy(), vmin=0, vmax=1, cmap="Blues", aspect="auto"), label=key)
    ax.set_xticks(range(len(labels)), labels)
    ax.set(yticks=range(3), xlabel="token", ylabel="layer", title=title)


attention = torch.stack([cache["pattern", layer][:, 0, FORK, : FORK + 1] for layer in range(3)], 1)
show(attention[0], f"What the fork reads, when the path is {problems[0][2]}", "attention")

# %% [markdown]
# One tree may mislead. If the model searches backward, then in every tree layer 0 should read the
# goal, layer 1 the edge into it, and layer 2 the edge before that. As a control, we count the
# same edges of the other arm. The search is *found* if each layer gives its place over half of its
# attention, in a model that is right at least 95% of the time.


# %%
def read_from(edges, target):
    """The positions of the edge that leads into a node."""
    first = 3 * [edge[1] for edge in edges].index(target)
    return slice(first, first + 3)


on_path, on_decoy = torch.zeros(3), torch.zeros(3)
for (edges, _, path), seen in zip(problems, attention, strict=True):
    (decoy_end,) = {target for _, target in edges} - {source for source, _ in edges} - {path[-1]}
    decoy = [next(source for source, target in edges if target == decoy_end), decoy_end]
    on_path[0] += seen[0, GOAL] / len(problems)
    for back in (1, 2):
        on_path[back] += seen[back, read_from(edges, path[-back])].sum() / len(problems)
        on_decoy[back] += seen[back, read_from(edges, decoy[-back])].sum() / len(problems)
print(f"Layer 0 gives the goal {on_path[0]:.0%} of its attention.")
for back in (1, 2):
    print(f"Layer {back}, {back} back: {on_path[back]:.0%} (other arm: {on_decoy[back]:.0%}).")
found = bool(right >= 0.95 and on_path.min() > 0.5)
print("The search is found." if found else "This run learnt something else. Try another seed.")

# %% [markdown]
# ### Exercise 2: how does an edge come to be on one token?
#
# An edge is two tokens, `4` and `>6`, but a head reads whole tokens. Find the mean attention that
# layer 0 pays from each edge's target to the token just before it.
#
# <details><summary>Solution</summary>
#
# ```python
# targets = torch.arange(1, GOAL, 3)
# to_source = cache["pattern", 0][:, 0, targets, targets - 1].mean()
# ```
# </details>

# %% tags=["exercise"]
to_source = ...  # cache["pattern", 0] is by tree, head, reading token and token read

# %%
one_back = cache["pattern", 0][:, 0].diagonal(-1, 1, 2)
check(to_source, lambda answer: abs(answer - one_back[:, :GOAL:3].mean()) < 1e-5)

# %% [markdown]
# ## Does it use what it reads?
#
# Attention shows where a model looks, and not what its answer depends on. For that we **patch**. We
# run a *corrupted* prompt, whose goal is the end of the other arm, and overwrite one token's vector
# (its **residual stream**) with that of the *clean* run. If the answer turns back to the clean one,
# that vector held the goal.
#
# A **hook** does it: a function that the model calls with an activation, and whose result it uses.

# %%
clean = tokens[:, : FORK + 1]
corrupted, wrong_step = clean.clone(), tokens[:, FORK + 1].clone()
for row, (edges, _, path) in enumerate(problems):
    children = {source: target for source, target in edges if target not in path}
    wrong_step[row] = VOCAB.index(f">{children[path[0]]}")
    corrupted[row, GOAL] = VOCAB.index(f"{children[children[children[path[0]]]]}")


# %%
def lead(logits):
    """By how much the clean step's logit beats the other step's, on average."""
    at_fork, rows = logits[:, FORK], range(len(logits))
    return (at_fork[rows, tokens[:, FORK + 1]] - at_fork[rows, wrong_step]).mean()


low, high = lead(model(corrupted)), lead(model(clean))
print(f"The clean step leads by {high:.1f} logits, and in the corrupted run by {low:.1f}.")

# %% [markdown]
# Now we patch one token at one layer, and see how much of that gap comes back.


# %%
def effect(name, position):
    """0 is the corrupted run's answer, and 1 the clean run's."""

    def copy_from_clean(activation, hook):
        activation[:, position] = cache[name][:, position]
        return activation

    patched = model.run_with_hooks(corrupted, fwd_hooks=[(name, copy_from_clean)])
    return float((lead(patched) - low) / (high - low))


# No token before the goal can see it, so patching those does nothing.
grid = torch.zeros(3, FORK + 1)
for layer in range(3):
    for position in range(GOAL, FORK + 1):
        grid[layer, position] = effect(f"blocks.{layer}.hook_resid_pre", position)
show(grid, f"Patching what enters each layer ({high - low:.0f} logits are at stake)", "effect")

# %% [markdown]
# This is the paper's Figure 2. Where the search is found, the effect starts on the goal's token,
# and has moved to the fork after layer 0.
#
# ### Exercise 3: which layers carry the search?
#
# Patch each layer's attention output at the fork. Its hook is `blocks.0.hook_attn_out`, and so on.
#
# <details><summary>Solution</summary>
#
# ```python
# by_layer = [effect(f"blocks.{layer}.hook_attn_out", FORK) for layer in range(3)]
# ```
# </details>

# %% tags=["exercise"]
by_layer = ...  # three effects

# %%
outputs = [name for name in cache if name.endswith("hook_attn_out")]
check(by_layer, lambda answer: list(answer) == [effect(name, FORK) for name in outputs])

# %% [markdown]
# ### Exercise 4: write a hook
#
# Stop the fork from reading the goal in layer 0. Set that one attention weight to zero, and rescale
# the fork's row so that it sums to 1 again.
#
# <details><summary>Solution</summary>
#
# ```python
# def hide_goal(pattern, hook):
#     pattern[:, :, FORK, GOAL] = 0
#     return pattern / pattern.sum(-1, keepdim=True)
# ```
# </details>


# %% tags=["exercise"]
def hide_goal(pattern, hook):
    return ...


# %%
def hides_the_goal(pattern):
    hooks = [("blocks.0.attn.hook_pattern", hide_goal)]
    blind = lead(model.run_with_hooks(clean, fwd_hooks=hooks))
    print(f"The right step leads by {blind:.1f} logits, and by {high:.1f} without the hook.")
    untouched = pattern[:, :, :FORK].allclose(cache["pattern", 0][:, :, :FORK])
    return untouched and not pattern[..., FORK, GOAL].any() and pattern.sum(-1).min() > 0.999


check(hide_goal(cache["pattern", 0].clone(), None), hides_the_goal)

# %% [markdown]
# ### Exercise 5: a task of your own
#
# Change the task to **"avoid this node"**. Two routes of three edges lead from the start to the
# same end. The node after `|` is on one of them, and the answer is the other. When the check
# passes, it trains a model on your task. Does that one search backward from the node to avoid?
# Every cell above is now a template for finding out.
#
# <details><summary>Solution</summary>
#
# ```python
# def avoid(arm):
#     start, a, b, c, d, end = rng.sample(range(NODES), 6)
#     edges = [(start, a), (a, b), (b, end), (start, c), (c, d), (d, end)]
#     rng.shuffle(edges)
#     return edges, rng.choice([c, d][:arm]), [start, a, b, end]
# ```
# </details>


# %% tags=["exercise"]
def avoid(arm):
    return ...  # six edges, the node to avoid (at most `arm` from the start), and the path


# %%
def is_a_detour(edges, avoided, path):
    walks = all(edge in edges for edge in zip(path, path[1:], strict=False))
    is_in_the_way = any(target == avoided for _, target in edges) and avoided not in path
    return len(set(edges)) == 6 and len(path) == 4 and walks and is_in_the_way


def trains_on(_):
    if not all(is_a_detour(*avoid(arm)) for arm in (1, 2, 3) * 20):
        return False
    detours = torch.tensor([tokens_of(*draw(avoid, 3, held_out=True)) for _ in range(500)])
    guesses = train(new_model(), avoid)(detours)[:, FORK].argmax(-1)
    print(f"Right at the fork: {(guesses == detours[:, FORK + 1]).float().mean():.0%} of 500.")
    return True


check(avoid(3), trains_on)

# %% [markdown]
# Next, [train-trees](train-trees.ipynb) does the same at the paper's size, with our tools.
