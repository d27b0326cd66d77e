"""Checkpoints: their format, and saving, finding and loading them under any layout."""
