"""An imaginary chip, which computes on the CPU, and StarCoder2."""
