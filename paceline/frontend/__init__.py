"""Text in, text out: all that happens to a request before and after the driver. Shared by every entry point."""
