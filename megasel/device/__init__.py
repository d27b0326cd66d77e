"""What differs between CPU and CUDA, and every private torch API."""
