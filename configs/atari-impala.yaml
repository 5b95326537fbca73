env:
  id: ALE/Pong-v5
  count: 32
  atari:
    size: 42
    sticky_actions: 0
policy:
  network: quick_cnn
algorithm:
  name: impala
  lr: [[4e5, 7e-4], [1.5e6, 1e-4]]
  segment_steps: 16
  epochs: 3
  c_clip: 0.9
  value_coef: 0.15
  entropy_coef: 0.002
run:
  steps: 2e6
  return_window: 32
