"""Convolution, pooling and normalisation: a set of kernels for each back end, and plain lax as their reference."""
