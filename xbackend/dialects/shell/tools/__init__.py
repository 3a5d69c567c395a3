"""Models of utilities such as `tr` and `bc`, which compute a program's output in Python without executing it."""
