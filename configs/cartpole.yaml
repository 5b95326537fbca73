# PPO on CartPole-v1 as Gymnasium defines it. It reaches 475, as a mean over 100 episodes, in about 60k steps.
env:
  id: CartPole-v1
  count: 16
algorithm:
  lr: [[0, 2e-3], [1e5, 2e-4]]
  # With segments of 32 steps and 8 epochs, about one seed in five has not reached 475 after 100k steps.
  segment_steps: 64
  gae_lambda: 0.98
  epochs: 6
  entropy_coef: 0
run:
  steps: 2e5  # About one run in ten needs more than 100k.
