"""Errors of Paceline's own. Bad input raises the built-in ValueError or OSError instead."""


class EngineError(RuntimeError):
    """The engine could not start, or could not finish a valid request."""
