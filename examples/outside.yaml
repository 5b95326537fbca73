# Trains on simulators that you start yourself, such as plain_simulator.py or simulator.c beside this file.
# Their task: walk along a line to a random goal. Random play scores about -17 and the best about -3.
env:
  observation_space: {type: box, low: -1, high: 1, shape: [2], dtype: float32} # position, goal
  action_space: {type: discrete, n: 3} # left, stay, right
simulators:
  launcher: none
  listen: tcp://127.0.0.1:5555 # Simulators PUSH to 5555 and connect their DEALER to 5556.
algorithm:
  batch_size: 512
  lr: 2e-3
  gamma: 0.9
run:
  steps: 2e4
