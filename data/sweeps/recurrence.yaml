# Does the circuit recur? The table of this sweep is stored as data/recurrence.csv.
- {notebook: train-trees, seed: [0, 1, 2, 3, 4], n: 250, evaluation_size: 1000}
- {notebook: train-scc, seed: [0, 1, 2, 3], n: 250, evaluation_size: 1000}
- {notebook: train-trees, layers: [3, 4, 8], n: 250, evaluation_size: 1000}
- {notebook: train-trees, seed: [0, 1, 2], grow: false, sinusoids: false, n: 250, evaluation_size: 1000}
