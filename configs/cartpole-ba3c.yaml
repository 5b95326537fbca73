# BA3C on CartPole-v1 as Gymnasium defines it. docs/results.md has what it reaches.
env:
  id: CartPole-v1
  count: 32
algorithm:
  name: ba3c
  lr: [[0, 2e-3], [3e5, 2e-4]]
  segment_steps: 20 # With BA3C's usual five, the policy often collapses and recovers.
  entropy_coef: 0.001
run:
  steps: 3e5
