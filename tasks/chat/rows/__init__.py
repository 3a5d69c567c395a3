"""Turns files of conversations or preference pairs into samples.

1. `converter` converts one row, with the help of `columns`, `values` and `messages`.
2. `cache` encodes files, and `sources` applies that to the job's paths. `rehearsal` has the rows of `--rehearse`.
3. `store` and `data` make samples of the encoded rows.
4. `counts`, `report` and `display` say what became of them.
"""
