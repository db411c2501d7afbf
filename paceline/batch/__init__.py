"""Batch jobs: a file of requests in, a file of replies out, resumable at any point."""
