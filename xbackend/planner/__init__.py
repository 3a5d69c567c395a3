"""Estimates of memory and step time, and the search for a layout. Nothing here needs a device, data or weights."""
