"""Building a run and driving it."""
