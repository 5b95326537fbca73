# Finite differences on Hopper-v5. docs/results.md has what it reaches. Needs the `mujoco` extra.
env:
  id: Hopper-v5
  count: 64
policy:
  network_kwargs: {hidden: [16]}
algorithm:
  name: finite_differences
  lr: 0.1
  noise_std: 0.1
run:
  steps: 1e6
