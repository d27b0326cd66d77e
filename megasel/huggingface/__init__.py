"""Hugging Face models in and out. Only `load`, `export` and `shards` import torch."""
