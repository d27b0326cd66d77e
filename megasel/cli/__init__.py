"""The `megasel` command, with one module for each subcommand.

A subcommand imports torch only after it has parsed its flags, so `--help` and mistakes are quick.
"""
