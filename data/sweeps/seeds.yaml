notebook: [train-trees, train-scc]
preset: quick
seed: [0, 1, 2]
