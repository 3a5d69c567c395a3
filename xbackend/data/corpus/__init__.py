"""Turns the files that a job names in `data.path` and `eval.path` into text documents.

`xbackend.data.sources` drives the three stages:

1. `listing` finds the files of one path, leaves out those that are not data, and assigns each of the rest to the
   training, validation or test split. Validation and test data are called "held out".
2. `selection` resolves conflicts between the job's paths, so that no file is both trained on and held out.
3. `documents` reads the text of each remaining file, whatever its format and compression.
"""
