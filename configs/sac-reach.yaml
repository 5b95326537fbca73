# SAC on a sparse goal, which it learns by hindsight replay. With algorithm.hindsight=false it never finds the goal.
# For DQN, give algorithm.name=dqn env.kwargs.discrete=true. docs/results.md has what they reach.
env:
  id: simmaster/Reach-v0
algorithm:
  name: sac
eval:
  every_steps: 5000
  episodes: 50
run:
  steps: 2e4
