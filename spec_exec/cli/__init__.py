"""The `spec-exec` command."""
