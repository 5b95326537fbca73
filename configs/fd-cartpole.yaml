# Finite differences on CartPole-v1 as Gymnasium defines it. It reaches 475, as a mean over 100 episodes, in 300k to 360k steps.
env:
  id: CartPole-v1
  count: 64
policy:
  network_kwargs: {hidden: [16]}
algorithm:
  name: finite_differences
  lr: 0.1
  noise_std: 0.2
run:
  steps: 1e6
