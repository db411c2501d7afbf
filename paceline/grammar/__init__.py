"""Structured output through llguidance, which is imported only once a request asks for it."""
