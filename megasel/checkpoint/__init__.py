"""Checkpoint files: their format, and saving, finding and reading them under any layout.

What a run takes from the checkpoint that it loads is decided in `megasel.runspec`.
"""
