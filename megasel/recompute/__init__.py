"""Activation recomputation as a library, which knows nothing of the trainer.

It has two front ends, which share the form of a dropped tensor that `replay` defines.

- `tape` serves layers that name their ops. A layer is traced into a `graph`. `costs` simulates its
  plans, `candidates` finds the good ones, and the `solver` chooses a `plan` that fits a budget.
  During training, the `manager` gives each layer a tape that follows the plan, and the `store`
  holds what is kept and rebuilds what is dropped.
- `capture` is `selective_recompute`, which records the ops of any model and plans with `min_cut`.
"""
