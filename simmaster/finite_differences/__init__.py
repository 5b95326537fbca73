"""Training by finite differences: workers play perturbed copies of the policy, and send back each episode's return.

The symbols are those of Allen, Raisbeck and Lee (2022). θ is the actor's weights as one vector, and σε a Gaussian
perturbation of it. ζ is the probe states on which policies are compared for novelty, and ω is the weight of novelty
against reward.
"""
