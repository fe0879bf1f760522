"""Hugging Face's trainers, fed from streams."""
