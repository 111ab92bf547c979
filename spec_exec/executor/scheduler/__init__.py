"""The scheduler, which chooses each step's batch and applies each step's result."""
