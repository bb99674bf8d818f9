"""Rewrites of a graph that keep its value. `plan.optimise` runs them in order."""
