"""An OpenAI-compatible HTTP server with TensorRT-LLM's routes. Nothing else imports its packages."""
