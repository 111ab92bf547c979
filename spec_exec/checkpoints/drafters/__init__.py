"""The published drafter formats: which one a checkpoint is in, and how its config is read."""
