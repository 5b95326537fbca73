env:
  id: ALE/Pong-v5
  count: 16
  atari:
    sticky_actions: 0
policy:
  network: nature_cnn
algorithm:
  lr: [[0, 2.5e-4], [1e7, 0]]
  segment_steps: 64
  minibatch_size: 256
  epochs: 4
  clip: 0.1
run:
  steps: 1e7
