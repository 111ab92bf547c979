"""The drafter as `nn.Module`s that can be trained. modes/dspark.py explains the terms, and serves the same maths."""
