# PPO on CartPole-v1 as Gymnasium defines it. It reaches 475, as a mean over 100 episodes, in 60k to 90k steps.
env:
  id: CartPole-v1
  count: 16
algorithm:
  lr: [[0, 2e-3], [1e5, 2e-4]]
  segment_steps: 32
  epochs: 8
  entropy_coef: 0
run:
  steps: 1e5
