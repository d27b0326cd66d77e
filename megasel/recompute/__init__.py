"""Activation recomputation as a library, which knows nothing of the trainer.

A layer is traced into a `graph`. The `solver` turns graphs and a budget into a `plan`. During
training, the `manager` gives each layer a `tape` that follows the plan, and the `store` holds what
is kept and rebuilds what is dropped.
"""
