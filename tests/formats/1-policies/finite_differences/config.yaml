env:
  id: format_toys:Steer
  kwargs:
    spaces: vector
  wrappers: []
  count: 4
  atari:
    size: 84
    stack: 4
    frame_skip: 4
    noop_max: 30
    sticky_actions: null
    clip_rewards: false
    life_loss: false
  params: {}
  info_keys: []
  observation_space: null
  action_space: null
simulators:
  processes: 0
  groups: auto
  timeout_seconds: 60.0
  startup_seconds: 300.0
  max_restarts: 3
  launcher: local
  ray_address: null
  listen: null
  keys: null
  insecure: false
policy:
  network: mlp
  network_kwargs:
    hidden:
    - 4
  recurrent: "none"
  recurrent_size: 64
  normalize_observations: true
  observation_clip_range: 10.0
  critic_only: []
  image_layout: auto
  load: null
  load_name: null
policies: {}
algorithm:
  name: finite_differences
  lr: 0.1
  optimizer: normalized
  batch_size: 8
  max_age: 10
  noise_std: 0.02
  noise: generator
  noise_table_size: 8388608
  entropy_coef: 0.0
  eval_prob: 0.05
  deterministic_evals: false
  episode_timestep_limit: null
  obs_stats_update_chance: 1.0
  novelty: false
  max_strategy_history_size: 200
  zeta_size: 200
  collect_zeta: true
master: null
eval: null
run:
  dir: null
  seed: 0
  steps: 400
  seconds: null
  stop_at_return: null
  return_window: 100
  device: auto
  precision: auto
  deterministic: false
  checkpoint_seconds: 60.0
  keep_every_steps: null
  callbacks: []
