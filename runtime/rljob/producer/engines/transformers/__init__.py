"""The engine that needs only transformers."""
