"""Models of bash's builtin commands. `table.BUILTINS` maps each builtin's name to its model."""
