# PPO on Acrobot-v1 as Gymnasium defines it. docs/results.md has what it reaches.
env:
  id: Acrobot-v1
  count: 32
algorithm:
  lr: [[0, 1e-3], [5e5, 1e-4]]
  segment_steps: 64
  epochs: 4
  entropy_coef: 0
run:
  steps: 5e5
