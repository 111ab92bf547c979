"""The `spec-exec` command: `main.py` is its entry point, and each subcommand has a file of its name.

Importing this package does not import torch, so that `--help` and mistakes in the flags are answered at once. Each
subcommand imports the executor only after it has checked its command line, and has printed a first line.
"""
