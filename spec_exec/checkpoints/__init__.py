"""config.json, tokenizers and weights in; normalised specs and checked tensors out. No checkpoint code is run."""
