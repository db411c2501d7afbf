"""Structured output through llguidance. Outside the server, it is imported only once a request asks for it."""
