"""PettingZoo environments, and the rules that assign their agents to policies."""
