"""The general family, which trains any decoder-only language model of the installed transformers."""
