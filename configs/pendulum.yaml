# PPO on Pendulum-v1 as Gymnasium defines it. docs/results.md has what it reaches.
env:
  id: Pendulum-v1
  count: 16
algorithm:
  lr: [[0, 2e-3], [2e5, 2e-4]]
  gamma: 0.95
  segment_steps: 64
  epochs: 10
  entropy_coef: 0
run:
  steps: 2e5
