"""The command-line flags. This package imports no torch, so that `--help` is quick.

Each flag is declared once, as a field of a frozen dataclass that is called a group (see `flag`).
`run.Config` holds the groups of a training run, and `reading` builds one from a command line.
Checkpoints store flags under their field names, so a field cannot be renamed.

A group's `problems` method yields a message for each combination of its flags that is not valid.
The messages are collected, so that a user sees all mistakes at once.
"""
