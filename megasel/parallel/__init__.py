"""Joining a job, its process groups, and tensor, context and data parallelism."""
