"""Data as people have it. Each module turns one layout into labelled files; `locate` picks the module."""
