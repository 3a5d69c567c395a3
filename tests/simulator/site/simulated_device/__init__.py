"""The simulated device, inside the process that uses it. docs/development.md lists its rules."""
