# Tic-tac-toe by self-play, against itself and a pool of its past selves. Needs the `multi-agent` extra.
# To score it against random legal play: `simmaster eval RUN --episodes 1000 --random player_1`.
# docs/results.md has what it reaches.
env:
  id: classic/tictactoe-v3
  count: 64
policies:
  player:
    agents: "player_*"
    self_play: {pool: 10, every_steps: 20_000}
policy:
  network_kwargs: {hidden: [128, 128], activation: relu}
algorithm:
  segment_steps: 16
  epochs: 4
  entropy_coef: [[0, 0.2], [4e5, 0.1], [6e5, 0.01]]
  lr: [[4e5, 1e-3], [6e5, 2e-4]]
eval:
  random: player_1
  episodes: 200
  every_steps: 100_000
run:
  steps: 6e5
