"""The built-in tasks. The core finds them through the entry points in `xbackend.tasks`, as it finds a plug-in's."""
