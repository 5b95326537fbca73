# IMPALA on CartPole-v1 as Gymnasium defines it. docs/results.md has what it reaches.
env:
  id: CartPole-v1
  count: 32
algorithm:
  name: impala
  lr: [[0, 2e-3], [3e5, 2e-4]]
  minibatch_size: 128
  entropy_coef: 0.001
run:
  steps: 3e5
