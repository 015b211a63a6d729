"""Variants as tables of layers, and the Flax modules that read them."""
