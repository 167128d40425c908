"""Plain PyTorch, Lightning and Hugging Face objects, presented as components."""
