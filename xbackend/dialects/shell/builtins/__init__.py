"""What bash's builtin commands do to a shell."""
