# Quick Pong, which a CPU learns in minutes. docs/performance.md has the time that it takes to reach +18.
# `env.id=ALE/Breakout-v5` switches the game.
#
# Protocol: no sticky actions, up to 30 no-ops at the start, 42×42 frames. Learning sees clipped rewards and
# a lost life as an ending; scores are raw, over whole games. To compare with papers, use atari-nature.yaml.
env:
  id: ALE/Pong-v5
  count: 32
  atari:
    size: 42
    sticky_actions: 0
policy:
  network: quick_cnn
algorithm:
  # Until it wins most points, the policy explores and leans on its value function. The schedules then make it
  # sure-footed. Lowering the entropy bonus much sooner leaves it winning only half of the points.
  lr: [[2.5e5, 1e-3], [5e5, 3e-4], [1e6, 1e-4]]
  entropy_coef: [[2.25e5, 0.02], [3.25e5, 0.004]]
  gae_lambda: [[2.25e5, 0.8], [3e5, 0.9]]
  value_coef: 5
  segment_steps: 32
  minibatch_size: 256
  epochs: 3
run:
  steps: 1e6
  return_window: 32
