"""From files to samples: tokenizers, indexed datasets, sample order and preprocessing."""
