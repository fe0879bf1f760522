"""Source files to records: listing them, detecting how they are written, and reading each format."""
