"""`simmaster sweep`: many ordinary runs at once, as a grid, a search or a population."""
