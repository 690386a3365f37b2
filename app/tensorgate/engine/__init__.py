"""A request's way to a model: routing, queue, batching and instances. No wire formats.

Unless a module says otherwise, its state belongs to the event loop's thread.
"""
