"""Tools about the hardware: what the compiler makes of each kernel, whether a machine works, and what runs fastest."""
