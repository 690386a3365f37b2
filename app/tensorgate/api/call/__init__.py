"""One inference call, from its first byte to its reply's last."""
