"""Runs a job on all cores and ranks, resumably, and publishes its output whole."""
