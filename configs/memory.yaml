# PPO with a GRU on a memory task: one of four lamps is lit, and must be named ten steps later.
# docs/results.md has what it reaches.
env:
  id: simmaster/Recall-v0
  kwargs: {cues: 4, delay: 10}
policy:
  recurrent: gru
algorithm:
  lr: 3e-3
  epochs: 4
  minibatch_size: 512
run:
  steps: 1e5
