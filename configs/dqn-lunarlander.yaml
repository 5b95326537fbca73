# DQN on LunarLander-v3, at its defaults. docs/results.md has what it reaches.
# Needs the `box2d` extra.
env:
  id: LunarLander-v3
algorithm:
  name: dqn
eval:
  every_steps: 25_000
run:
  steps: 1.5e5
