"""Paged attention: the cache's layout, a step's metadata, the backends, and the choice among them by architecture."""
