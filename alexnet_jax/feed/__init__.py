"""Batches on the devices: cut from images that stay there, or streamed from the host."""
