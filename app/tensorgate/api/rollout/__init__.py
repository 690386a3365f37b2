"""Trying a version on real requests: the traffic split, and copies for a shadow."""
