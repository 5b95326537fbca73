"""From observations to actions and values: normalisers, networks and action heads."""
