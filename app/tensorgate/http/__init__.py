"""The HTTP shell: the FastAPI app, its routes and error table, and the server that runs it."""
