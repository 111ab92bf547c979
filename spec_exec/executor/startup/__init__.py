"""Start-up, which runs once: it checks the options, loads the models and wires the executor's parts together."""
