"""Variants as tables of layers, and the Flax module that reads them."""
