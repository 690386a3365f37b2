"""What every transport calls: the life of one inference call, and the operations on models."""
