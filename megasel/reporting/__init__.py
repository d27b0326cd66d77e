"""What a run shows: console, metrics file, TensorBoard and plots."""
