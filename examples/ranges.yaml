# Ranges of PPO's settings. docs/sweeps.md explains each key that such a file may have.
#   simmaster sweep --config cartpole.yaml --dir runs/search --search examples/ranges.yaml run.steps=3e4
#   simmaster sweep --config cartpole.yaml --dir runs/population --pbt examples/ranges.yaml
ranges:
  algorithm.lr: {low: 1e-5, high: 1e-2}
  algorithm.epochs: {low: 1, high: 10}
  algorithm.entropy_coef: [0, 0.001, 0.01]
