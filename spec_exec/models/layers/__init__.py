"""The layers that native targets and drafters are built from."""
