# PPO on Hopper-v5 as Gymnasium defines it. docs/results.md has what it reaches.
# Needs the `mujoco` extra.
env:
  id: Hopper-v5
  count: 32
algorithm:
  lr: [[0, 6e-4], [1e6, 3e-5]]
  segment_steps: 64
  epochs: 10
  entropy_coef: 0
run:
  steps: 1e6
