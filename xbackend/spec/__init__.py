"""The "specs" of backends and model families, and the registry that finds them among the installed plug-ins.

A spec describes a plug-in without importing torch, so that checking and rendering a job stay fast. The plug-in's
"runtime" is the class that does the actual work, and is imported only in the processes that need it.
"""
