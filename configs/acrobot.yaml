# PPO on Acrobot-v1 as Gymnasium defines it. It reaches -100, as a mean over 100 episodes, in 60k to 90k steps.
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
