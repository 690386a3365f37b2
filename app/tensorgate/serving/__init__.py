"""From files to running models: repository, lifecycle, scheduling, workers. No wire formats.

Unless a module says otherwise, its state belongs to the event loop's thread.
"""
