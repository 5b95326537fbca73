# Finite differences on CartPole-v1 as Gymnasium defines it. docs/results.md has what it reaches.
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
