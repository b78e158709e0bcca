"""Hugging Face transformers. Install it with the `hf` extra."""
