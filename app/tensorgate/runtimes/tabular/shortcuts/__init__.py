"""Short cuts past the fixed cost of a call to scikit-learn, which is most of what a few rows cost.

A short cut stands in for one method of one fitted step. It only accepts: for any data that it is
not sure of, it returns None, and the library's own method runs. It never writes to its input.
"""
