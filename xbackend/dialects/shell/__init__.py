"""A static reader of bash: it works out which programs a script would run, without executing anything.

Every value that it reports is either the value that bash would compute or marked as unknown. Start at `reader`.
"""
