"""Streams in the forms that training frameworks take. Each module needs its framework installed."""
