"""Repositories in buckets and on the hub. Nothing here is imported until a URL is served."""
