# SAC on HalfCheetah-v5, at its defaults. `env.id=Hopper-v5` switches the task. docs/results.md has what it reaches.
# Needs the `mujoco` extra.
env:
  id: HalfCheetah-v5
algorithm:
  name: sac
eval:
  every_steps: 10_000
run:
  steps: 1e5
