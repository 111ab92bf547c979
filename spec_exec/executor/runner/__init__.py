"""The device's side of a step: its inputs, the step function, and its CUDA graphs."""
