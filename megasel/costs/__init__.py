"""What the parts of a model cost in bytes and seconds, and the machines that run them."""
