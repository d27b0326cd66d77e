"""Comparing layouts of one job: the layout search, dry runs, and advice on what would fit."""
