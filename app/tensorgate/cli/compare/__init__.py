"""`tensorgate compare`: replay requests against two servers."""
