# IMPALA on Pong, for a CPU. docs/results.md has what it reaches.
# More epochs with a smaller entropy bonus can make its policy collapse.
#
# Protocol: as in atari.yaml, so no sticky actions and 42×42 frames.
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
  lr: [[2.5e5, 7e-4], [7e5, 3e-4], [3e6, 1e-4]]
  segment_steps: 16
  epochs: 2
  c_clip: 0.9
  value_coef: 0.25
  entropy_coef: 0.008
run:
  steps: 3e6
  return_window: 32
