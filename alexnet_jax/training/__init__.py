"""The pure step, and the host loop around it."""
