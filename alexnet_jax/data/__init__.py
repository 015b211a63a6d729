"""The host side of the input: sources, decoding, packs and the loader. Nothing here uses JAX."""
