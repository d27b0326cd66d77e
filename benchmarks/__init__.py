"""What maintainers run to measure megasel: `python -m benchmarks.NAME`, from the clone."""
