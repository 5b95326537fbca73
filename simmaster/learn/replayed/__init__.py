"""Learning from a replay buffer: the learner, and the fused updates of SAC and DQN."""
