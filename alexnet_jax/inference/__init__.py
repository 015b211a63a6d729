"""The loaded classifier, and evaluation."""
