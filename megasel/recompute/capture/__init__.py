"""`selective_recompute`: recomputation for any model, by recording the ATen calls of its blocks.

A block's forward pass runs once, under a dispatch mode that records every op. When the block
returns, a budget frees some of the tensors that autograd has saved. When backward reads such a
tensor, the recorded ops that made it are replayed. The block's Python never runs twice.

The modules of this package share these terms:

- A **block** is a module that megasel plans for, usually one transformer layer. Blocks of one
  **kind** have the same classes of submodules and the same shapes of weights.
- A **call** is one forward call of a block. A **pass** is all calls from the first one until
  backward, so it is usually one microbatch.
- An **op** is one call of an ATen operator.
- A **value** is the content of a storage between two writes.
- A **level** says how much a call recomputes. Level 0 keeps all that autograd saves, and each later
  level replays more ops.
- The **plain** model is the model without megasel, and a call's **plain bytes** are what the call
  would keep there.
- A **foreign kernel** bypasses the dispatcher, as Triton, NumPy and many C++ extensions do.

A good order to read the modules in is:

1. `handle`, `blocks` and `overrides` attach megasel to a model.
2. `values` and `operators` describe what is recorded, and replay it.
3. `recorder`, `storages`, `functions` and `audit` record a call, and `recording` is their result.
4. `levels` ranks the ops by their measured times.
5. `calls` follows the calls of a pass, and `activation_budget` and `memory_budget` choose their
   levels. The first uses `templates`. The second uses `device_budget`, `forecast`, `plans` and
   `meter`.
6. `head` saves memory in the output layer and the loss. `inputs` and `tokenwise` are a memory
   budget's last resorts.
7. `report` prints the plan.
8. `compiled` and `stretches` turn a block under `torch.compile` into ops that can be recorded.
"""
