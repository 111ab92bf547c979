"""What a drafter learns from: prompts, the target's answers to them, and its hidden states."""
