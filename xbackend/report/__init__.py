"""`xb report`, which writes one self-contained HTML page about one or several runs. This package imports no torch."""
