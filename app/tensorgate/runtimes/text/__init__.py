"""Hugging Face models: text or images in, and answers out."""
