# PPO on Pendulum-v1 as Gymnasium defines it. It reaches -250, as a mean over 100 episodes, in 35k to 80k steps.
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
