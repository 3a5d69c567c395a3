"""The simulated device, inside the process that uses it. docs/simulator.md lists its rules."""
