"""Harmonic phonons of a crystal."""
