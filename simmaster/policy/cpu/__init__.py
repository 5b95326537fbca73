"""CPU speed-ups for the built-in CNNs (prepacked weights, skipping repeated patches), tested against plain torch."""
