"""Reads folders and stores to find which models are wanted."""
