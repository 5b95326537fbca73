# DQN on Pong, for a CPU, with the protocol and the network of atari.yaml. docs/results.md has what it reaches.
env:
  id: ALE/Pong-v5
  count: 16
  atari:
    size: 42
    sticky_actions: 0
algorithm:
  name: dqn
  lr: 5e-4
  replay_size: 1e5
  epsilon: [[0, 1], [1e5, 0.3]]
  epsilon_spread: 3
eval:
  every_steps: 50_000
run:
  steps: 5e5
  return_window: 32
