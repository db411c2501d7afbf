"""Decides what every step computes. Plain Python and NumPy: no torch, Ray or ZeroMQ."""
