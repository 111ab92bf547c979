"""The typed options, under TensorRT-LLM's names. Nothing here touches a tensor or a checkpoint."""
