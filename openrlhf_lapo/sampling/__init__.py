"""vLLM and transformers behind one interface, for training and evaluation alike."""
