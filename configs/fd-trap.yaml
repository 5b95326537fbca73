# Novelty search on the trap, where the best reward lies behind a wall. With `algorithm.novelty=false` it stays at the wall.
# docs/results.md has what it reaches.
# Watch it with `simmaster eval RUN --video trap.gif`.
env:
  id: simmaster/Trap-v0
  count: 64
policy:
  network_kwargs: {hidden: [32, 32]}
  normalize_observations: false
algorithm:
  name: finite_differences
  lr: 0.07
  noise_std: 0.12
  batch_size: 22
  eval_prob: 0.3 # So that ω notices a better reward before novelty has moved on.
  novelty: true
  max_strategy_history_size: 100
  zeta_size: 32
run:
  steps: 7e6
  stop_at_return: 300
