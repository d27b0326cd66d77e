"""`selective_recompute`: recomputation for any model, by recording the ATen calls of its blocks."""
