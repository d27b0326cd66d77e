"""Keyed randomness: the same numbers on replay, on resume and under any layout."""
