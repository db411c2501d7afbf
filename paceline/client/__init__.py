"""Using a server from Python, and starting one as a Ray job. Importing it loads neither torch nor Ray."""
