"""Resolving a command, and the checkpoint that it loads, into the description of one run.

A job resolves its flags in two steps:

1. `command_line.parse_run` runs before the ranks meet. It fills in the flags from --init-from-hf
   and from the newest manifest in --load, so that mistakes are refused quickly.
2. `start.find_start` then verifies the checkpoint's files, and may fall back to an older
   checkpoint. `spec.resolve` turns the flags and that checkpoint into the `RunSpec`.

`resume` holds the rules for what a run takes from its checkpoint. Those for the tokenizer are in
`tokenizer`, and those for the pipeline schedule in `saved_schedule`. `compatibility` refuses or
warns of changed flags, and `schedule_checks` does so for the learning rate.

Nothing in this package writes a file.
"""
