"""What the tests share: servers, tokenizers, and ways to build and to read back."""
