"""Conversations as text: reading them, rendering them with a chat template, and finding the assistant's turns."""
