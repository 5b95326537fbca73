# PPO on CartPole-v1 as Gymnasium defines it. docs/results.md has what it reaches.
env:
  id: CartPole-v1
  count: 16
algorithm:
  lr: [[0, 2e-3], [1e5, 2e-4]]
  # With shorter segments and more epochs, more seeds are slow to solve it.
  segment_steps: 64
  gae_lambda: 0.98
  epochs: 6
  entropy_coef: 0
run:
  steps: 2e5  # This leaves room for an unlucky run.
