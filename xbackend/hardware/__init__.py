"""What is known of a machine: the table of devices, and the memory of the host."""
