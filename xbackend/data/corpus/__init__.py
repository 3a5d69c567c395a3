"""From the files that people have to documents: which files are data, of which split, and what text they hold."""
