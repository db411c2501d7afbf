"""Starts the workers, on Ray or in this process, and drives them with the scheduler's plans."""
