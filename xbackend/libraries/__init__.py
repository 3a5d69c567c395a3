"""Coping with third-party libraries: hidden packages, optional extras and older versions."""
