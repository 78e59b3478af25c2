"""One module for each command. Each has a `register(app)`, and imports the library only when it runs."""
