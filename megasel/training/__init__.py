"""Building a run from its `RunSpec`, and driving it.

`loop.train` is the entry point. `setup` builds the data, the plan and the `Trainer`, and the loop
then steps, evaluates and saves. `evaluate_only` is the shorter way that --skip-train takes.

All ranks take the same steps in the same order, since most steps contain a collective.
"""
