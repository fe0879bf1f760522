"""Small helpers that every layer uses: sizes and plurals, threads, and this process's memory."""
