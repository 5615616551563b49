notebook: train-trees
preset: quick
nodes: [10, 12, 16, 20]
