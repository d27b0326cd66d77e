"""A Megatron-style GPT trainer with profile-guided selective activation recomputation.

The public interface is the command line, the files it writes, and `megasel.pretrain.main`.
Every other module is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
