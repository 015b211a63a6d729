"""Optimizers, the pure step and the host loop."""
