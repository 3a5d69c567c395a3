"""Descriptions of hardware: the table of device specifications, and the host's memory limits."""
