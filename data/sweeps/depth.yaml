notebook: train-trees
preset: quick
layers: [3, 4, 6, 8]
