"""What a dataset's files hold, and the fetching, checking and decoding of their row groups."""
