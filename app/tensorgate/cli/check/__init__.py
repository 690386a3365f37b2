"""`tensorgate check`: load and try models without serving them."""
