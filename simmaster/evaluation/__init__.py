"""Playing a fixed policy to score it, during a run or after it."""
