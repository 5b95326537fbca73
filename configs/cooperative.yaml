# Three agents learn to cover three landmarks without colliding. Their spaces are equal, so they share one policy.
# docs/results.md has what it reaches. Needs the `multi-agent` extra.
env:
  id: mpe/simple_spread-v4
  count: 32
algorithm:
  gamma: 0.95
  segment_steps: 25
  epochs: 5
  minibatch_size: 600
run:
  steps: 4e5
