"""What differs between the CPU and CUDA: kernels, compilation, clocks and memory."""
