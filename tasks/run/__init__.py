"""How work is run: in steps of units, on an executor, with a reporter that is told of progress."""
