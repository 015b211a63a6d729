"""Data as people have it. `locate` finds a source's files, and `meaning` works out their labels and splits."""
