# PPO with the usual settings for legged robots, which are those of Isaac Lab's velocity tasks on flat ground.
# It trains the small task that simmaster ships. docs/tensor-environments.md has the env.id for each real simulator.
env:
  id: simmaster/Trot-v0
  count: 4096
policy:
  network_kwargs: {hidden: [128, 128, 128], activation: elu}  # Rough ground takes [512, 256, 128].
algorithm:
  segment_steps: 24
  epochs: 5
  minibatch_size: 24576  # A quarter of the batch.
  lr: 1e-3
  kl_target: 0.01
  entropy_coef: 0.005
  value_coef: 1
  max_grad_norm: 1
run:
  steps: 5e6
