"""Attention: the heads that a rank holds, the kernels, and the exchanges between ranks."""
