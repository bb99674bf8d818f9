"""Relaxing files into a database that can be resumed, here or on a cluster."""
