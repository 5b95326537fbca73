"""From observations to actions and values: the policy interface, its networks and heads, and the predictor."""
