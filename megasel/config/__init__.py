"""Flags: each is declared once, as a field of a frozen dataclass."""
