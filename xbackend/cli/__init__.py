"""The `xb` command: one module per subcommand."""
