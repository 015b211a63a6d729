"""Convolution, pooling and normalisation, tuned for each back end."""
