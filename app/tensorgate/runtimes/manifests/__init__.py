"""Other servers' config files. The rest of the server uses them only through `readers`."""
