"""`xb sample`"""

from typing import Annotated

import typer

from xbackend.cli.options import Base, Emulate, Platform, Run, Step, existing_folder, positive


def sample(
    run: Run,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to go on from.")],
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, metavar="X", help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(max=1, callback=positive, metavar="X", help="Draw from this much of the probability.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63, metavar="N", help="For the draws.")] = 0,
    step: Step = None,
    platform: Platform = None,
    emulate: Emulate = False,
    base: Base = None,
) -> None:
    """Generate text from a run."""
    from xbackend.checkpoint.folders import find_checkpoint

    checkpoint = find_checkpoint(run, step)
    from xbackend.checkpoint.sample import sample
    from xbackend.family import Sampling

    request = Sampling(prompt, max_tokens, temperature, top_p)
    print(sample(checkpoint, request, seed, platform, emulate, existing_folder(base)))
