"""`python -m spec_exec`, which is the `spec-exec` command."""

from spec_exec.cli.main import main

main()
