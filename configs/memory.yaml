# PPO with a GRU on a memory task: one of four lamps is lit, and must be named ten steps later.
# It reaches 0.99, as a mean over 100 episodes, in 20k to 35k steps. With policy.recurrent=none it stays at chance, 0.25.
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
