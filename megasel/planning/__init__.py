"""The recompute plan for one parallel layout, and its predicted memory and step time."""
