"""Find likely mistakes in an imported job, whatever its trainer. Each check adds a warning or an error to the draft."""

import json
import os
import re

from xbackend.data.media.caption_encoding import looks_garbled
from xbackend.dialects.draft import JobDraft, to_error_key

#: Matches a parallel degree in a name, such as `tp4` in `llama_tp4_pp2`.
_DEGREE_IN_NAME = re.compile(r"(?<![a-z])(?P<axis>dp|mp|tp|pp|cp)(?P<degree>[0-9]{1,3})(?![0-9])")


def check_job(draft: JobDraft) -> None:
    """Run the checks that concern a single job, after all of its flags have been read."""
    _check_garbled_text(draft)
    _check_degrees_in_output_name(draft)
    _check_unused_rdma_settings(draft)


def check_shared_token_files(drafts: list[JobDraft]) -> None:
    """Warn if two jobs of one script read the same tokenized data, but train models of different families."""
    first_job_by_path: dict[str, JobDraft] = {}
    for draft in drafts:
        reads_token_files = "data.path" in draft.values and "data.seq_len" in draft.values
        if not reads_token_files:
            continue

        data_path = f"{draft.root}/{draft.get('data.path')}"
        first_job = first_job_by_path.setdefault(data_path, draft)
        if first_job.get("model.family") != draft.get("model.family"):
            message = f"the job at {first_job.location} reads the same token files, with another model's vocabulary"
            draft.warn(message, draft.values["data.path"].location, fix="tokenize the data separately for each job")


def _check_garbled_text(draft: JobDraft) -> None:
    """Add an error for each value that seems to be decoded with the wrong encoding.

    A short GBK text is often valid UTF-8 too, so reading the file succeeds and gives a mix of unrelated alphabets.
    """
    for key, entry in draft.values.items():
        text = json.dumps(entry.value, ensure_ascii=False, default=str)
        if draft.is_set_by_user(key) or not looks_garbled(text):
            continue

        error_key = to_error_key(f"garbled.{key}")
        message = f"{key} looks garbled, as if its file were not in {draft.context.encoding.upper()}"
        fix = f"--set data.encoding=gbk, or the file's own. If the text is right, --set unsettled.{error_key}=false"
        draft.add_error(error_key, message, entry.location, fix=fix)


def _check_degrees_in_output_name(draft: JobDraft) -> None:
    """Warn if the output folder has a name like `llama_tp4_pp2`, and the job has different parallel degrees."""
    tp = draft.get("parallel.tp")
    pp = draft.get("parallel.pp")
    cp = draft.get("parallel.cp")
    if None in (tp, pp, cp) or not draft.world_size:
        return

    output_dir = str(draft.get("output.dir", ""))
    name = os.path.basename(output_dir.rstrip("/"))
    named_degrees = list(_DEGREE_IN_NAME.finditer(name.lower()))
    if len(named_degrees) < 2:  # A single match may be a coincidence, as in `clips_mp4`.
        return

    world_size = draft.world_size.value
    dp = world_size // (tp * pp * cp)
    actual_degrees = {"dp": dp, "tp": tp, "mp": tp, "pp": pp, "cp": cp}  # Paddle calls tensor parallelism "mp".
    if any(int(named["degree"]) != actual_degrees[named["axis"]] for named in named_degrees):
        message = f"the task is named {name}, but runs as dp {dp}, tp {tp}, pp {pp} on {world_size} devices"
        draft.warn(message, draft.values["output.dir"].location, fix="rename it")


def _check_unused_rdma_settings(draft: JobDraft) -> None:
    """Warn if the script configures RDMA but starts only one process, which suggests a missing launcher."""
    rdma_keys = [key for key in draft.values if key.startswith("backend.rdma_")]
    is_single_process = draft.world_size is not None and draft.world_size.value == 1
    if rdma_keys and is_single_process:
        message = "the script sets up a network between nodes, but starts a single process"
        draft.warn(message, draft.values[rdma_keys[0]].location, fix="use --devices N, or a launcher")
