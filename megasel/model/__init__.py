"""The GPT, written once for every layout and every recompute plan."""
