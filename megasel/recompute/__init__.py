"""Recomputation as a library: from each layer's graph and a budget to a plan, and its replay."""
