"""Files in buckets and on the hub, and the cache that holds copies. It knows nothing of models."""
