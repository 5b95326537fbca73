# SAC on Pendulum-v1, at its defaults. docs/results.md has what it reaches.
env:
  id: Pendulum-v1
algorithm:
  name: sac
eval:
  every_steps: 2000
run:
  steps: 8000
