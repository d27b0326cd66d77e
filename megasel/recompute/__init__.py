"""Selective recomputation. Nothing here knows what a GPT is."""
