"""`xb prepare`"""

import os

from xbackend.cli.options import JobArgument, Overrides, load_job
from xbackend.job.model import resolve_model


def prepare(job: JobArgument = None, overrides: Overrides = None) -> None:
    """Tokenize the job's text ahead of time, and print where its tokens are."""
    from xbackend.data.indexed import open_tokens
    from xbackend.data.sources import prepare_corpora
    from xbackend.data.tokens import open_splits

    file = load_job(job, overrides)
    os.environ.update(file.job.env)  # It may say where the caches are.
    model = resolve_model(file)
    corpora = prepare_corpora(file, model)
    for corpus in corpora:
        for prefix in corpus.prefixes:
            print(f"{corpus.name}: {len(open_tokens(prefix)):,} tokens in {prefix}.bin")
    splits = open_splits(corpora, file.job.data, model.sizes.vocabulary, file.job.train.seed)
    print(
        f"Samples of {file.job.data.seq_len} tokens: {len(splits.train):,} training, "
        f"{len(splits.validation or ()):,} validation, {len(splits.test or ()):,} test"
    )
