"""Secrets reach the workers, and nothing that is printed or written. Every value here is made up."""

import json
import os
from pathlib import Path

import pytest

from tests.checkpoint.runs import train
from tests.faults.injected import in_update
from tests.jobs import write_job
from tests.report.runs import event, start, write_run
from xbackend.errors import InputError
from xbackend.job.file import open_job
from xbackend.job.schema import Job
from xbackend.rundir.events import record_event
from xbackend.secrets import is_secret, mask_secrets

#: Every made-up secret has this in it, so that a test can search any output for it.
HUSH = "hushHUSH7"
TOKEN = f"hf_{HUSH}{'Ab3' * 8}"
#: Names that make any value a secret.
SECRET_NAMES = """
HF_TOKEN_WRITE HF_AUTH OBS_SK OBS_AK AUTHORIZATION HUGGING_FACE_HUB_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
WANDB_API_KEY_TEAM MYSQL_PWD REDIS_PASS DB_PASSWORD_PROD GITHUB_PAT apiToken HFTOKEN TOKEN KEY SSH_PASSPHRASE COOKIE
SLACK_WEBHOOK_URL SENTRY_DSN LABEL_STUDIO_TOKEN TEXT_API_KEY N8N_TOKEN
SSHPASS SERVERCHAN_SENDKEY OTEL_EXPORTER_OTLP_HEADERS HF_TOKEN_FOR_DIR
WANDB_LOGIN DB_PSW SMTP_PSWD VPN_PSK GIT_CRED DOOR_PASSCODE
"""
#: Values that are secrets under any name.
SECRET_VALUES = [
    f"me:{HUSH}@host:80",
    f"me@corp.example:{HUSH}@10.0.0.1:8080",
    f"DOMAIN\\me:a@b#{HUSH}@proxy.example",
    f"http://me:a/{HUSH}@proxy.example",
    f"https://{HUSH}@git.example/a.git",
    f"redis://:{HUSH}@cache.example",
    f"https://mirror.example/a?token={HUSH}",
    f"https://bucket.example/a?X-Amz-Expires=60&X-Amz-Signature={HUSH}",
    f"https://blob.example/a?sv=2024&sig={HUSH}",
    f"--verbose --token {HUSH}",
    f"--api-key={HUSH}",
    f"Bearer {HUSH}",
    f"Authorization: Basic {HUSH}",
    f'{{"password": "{HUSH}"}}',
    f"Server=db;Password={HUSH};",
    f"-Xmx1g -Dhttp.proxyPassword={HUSH}",
    f"-s -u me:{HUSH}",
    f"https://bots.example/bot123456789:AA{HUSH}{'x1' * 12}/sendMessage",
    TOKEN,
    f"ghp_{HUSH}{'x1' * 14}",
    f"sk-proj-{HUSH}{'x1' * 14}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{HUSH}",
    f"{HUSH}{'0f' * 16}",
    f"upload --id 7 -z {HUSH}q8Zr2LmX0vTe4Kd9Wn",
    f"scott/{HUSH}@orcl",
    f"upload a b -k {HUSH}",
    f"{HUSH}q8Zr2LmX0vTe",
    f"{HUSH}-1111-2222-3333-444455556666",
]
#: Texts with a key in a URL, or a password in a command. Messages hide these too.
URLS_AND_COMMANDS = [
    f"https://hooks.slack.com/workflows/T01/A02/3/{HUSH}",
    f"https://open.larksuite.com/open-apis/bot/hook/{HUSH}",
    f"https://oapi.dingtalk.com/robot/send?access_token=1&sign={HUSH}",
    f"https://discord.com/api/v10/webhooks/1/{HUSH}",
    f"https://corp.webhook.office.com/webhookb2/{HUSH}",
    f"https://chat.example/hooks/{HUSH}",
    f"https://maker.ifttt.com/trigger/done/with/key/{HUSH}",
    f"https://hc-ping.com/{HUSH}/nightly",
    f"https://ntfy.sh/{HUSH}",
    f"https://api.day.app/{HUSH}/finished",
    f"https://sctapi.ftqq.com/{HUSH}.send",
    f"https://any.example/v1/{HUSH}q8Zr2LmX0vTe/done",
    f"https://any.example/{HUSH}-1111-2222-3333-444455556666",
    f"https://any.example/run?code={HUSH}q8Zr2LmX0vTe",
    f"https://status.example/api/push/{HUSH}?status=up",
    f"keytool -list -storepass {HUSH}",
    f"htpasswd -bc users me {HUSH}",
    f"tgram://{HUSH}/42",
    f"hc-ping.com/{HUSH}",
    f"ossutil cp a b -i me -k {HUSH}",
    f"./obsutil config -i=me -k={HUSH} -e=obs.example",
    f"coscli cp a b -i me -k '{HUSH}'",
    f"mc alias set store https://store.example me {HUSH}",
    f"qshell account me {HUSH} name",
    f"aws configure set aws_secret_access_key {HUSH}",
    f"rclone config create box sftp user me pass {HUSH}",
    f"ngrok config add-authtoken {HUSH}",
    f"mongosh -u me -p {HUSH}",
    f"sshpass -p{HUSH} ssh node1",
    f"sqlcmd -U me -P {HUSH}",
    f"7z x -p{HUSH} data.7z",
    f"unzip -P {HUSH} data.zip",
    f"ldapsearch -D me -w {HUSH}",
    f"openssl enc -d -pass pass:{HUSH}",
    f"smbclient //nas/data -U me%{HUSH}",
    f"lftp -u me,{HUSH} ftp.example",
    f"echo {HUSH} | sudo -S mount /data",
    f"echo '{HUSH}' | docker login -u me --password-stdin",
    f"curl -H 'X-Api-Key: {HUSH}' https://any.example",
    f'curl -H "PRIVATE-TOKEN:{HUSH}" https://any.example',
    f"machine git.example login me password {HUSH}",
    f"scott/{HUSH}@db:1521/orcl",
    f"scott/{HUSH}@//db/orcl",
    f"sqlplus -s scott/{HUSH}@main",
    f"jdbc:oracle:thin:scott/{HUSH}@db",
]
SECRETS = dict.fromkeys(SECRET_NAMES.split(), HUSH)
SECRETS["ALERT_URL"] = f"https://any.example/{HUSH}"
SECRETS |= {f"PLAIN_{number}": value for number, value in enumerate(SECRET_VALUES + URLS_AND_COMMANDS)}
#: Variables that look like secrets but are not.
NON_SECRETS = {
    "MAX_TOKENS": "4096",
    "MAX_TOKEN_LEN": "512",
    "EOS_TOKEN": "end",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKENIZER_MODEL": "/models/hf_Qwen2ForCausalLMConverted/tokenizer.model",
    "HF_TOKEN_PATH": "/run/hf",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "SSH_AUTH_SOCK": "/run/agent",
    "TEXT_KEY": "content",
    "EXTRA": "--tokenizer gpt2 --max-tokens 5 --id_token BW_STYLE --num-key-value-heads 8",
    "GIT_COMMIT": "0f" * 20,
    "IMAGE": "registry.example:5000/xb:1@sha256:0f0f",
    "HF_ENDPOINT": "https://mirror.example:8443/a@main?lang=en",
    "WANDB_NAME": "llama3-8b-sft-lr1e-5-bs128-run2-final-try",
    "HCCL_ALGO": "level0:NA;level1:ring",
    "INCLUDE": "node1:0,1@node2:0,1",
    "AUTHOR": "me@corp.example",
    "HF_TOKEN": "",
    "NCCL_PAT_ENABLE": "2",
    "CACHE_KEY": "v3",
    "PASS_AT_K": "10",
    "NOTIFY": "mailto:me@corp.example",
    "RUN_NAME": "llama3SftLr2e5Bs128Seq4096Warmup100Run2",
    "DOCKER_ARGS": "-u 1000:1000",
    "SORT_KEY": "created_at",
    "DATA_NAME": "sk-telecom_customer_dialogues_2024",
    "BASE": "Qwen/Qwen2.5-7B@main",
    "TEACHER_MODEL": "org/model@step1000",
    "WEIGHTS": f"https://hub.example/meta/Meta-Llama-3-8B-Instruct/resolve/{'0f' * 20}/config.json",
    "INDEX": "https://mirror.example/whl/cu121/Qwen2ForCausalLMConverted/wikipedia20240101",
    "GATEWAY": "http://pushgateway.example:9091/metrics/job/train",
    "SYNC": "ossutil cp -r a oss://bucket/b && mkdir -p out && ssh -p 2222 node1 sort -k 2",
    "CUDA_MPS_DEVICE": "GPU-0f0f0f0f-1111-2222-3333-444455556666",
    "LOGIN_NODE": "login01",
    "WANDB_NOTES": "baseline with Llama3x8B4096ctx2e5lr run",
    "REMARK": f"after commit {'0f' * 20}",
    "ROBOT_DATA_URL": "https://data.example/data/robots.tar",
    "METRIC": "eval/pass@k",
    "CONDA_ENV": "team/env@stable",
    "SETUP": "https://data.example/hooks/setup.sh",
    "ENCODER_ARGS": "--pass 2",
}


def find_leaked_lines(result):
    """Return the lines of a command's output and messages that have a secret in them."""
    lines = (result.out + result.err).splitlines()
    return [line for line in lines if HUSH in line]


def find_leaked_files(folder):
    """Return the files at any depth of a folder that have a secret in them."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [file for file in files if HUSH.encode() in file.read_bytes()]


@pytest.mark.parametrize("launcher", ["torchrun", "kubernetes"])
def test_a_rendered_script_requires_each_secret_without_containing_it(xb, launcher):
    result = xb("render", write_job(env=SECRETS | NON_SECRETS), "--platform", "cuda", "--launcher", launcher)
    assert result.status == 0, result.err
    assert find_leaked_lines(result) == []

    # A script demands a variable with the shell's ${NAME:?message}.
    demanded = {name for name in SECRETS | NON_SECRETS if f"${{{name}:?" in result.out}
    assert demanded == set(SECRETS)
    assert all(json.dumps(value) in result.out for value in NON_SECRETS.values())


@pytest.mark.parametrize("text", URLS_AND_COMMANDS)
def test_a_key_in_a_url_or_a_password_in_a_command_is_masked(text):
    assert HUSH not in mask_secrets(f"cannot run {text}")


def test_a_sentence_about_tokens_and_keys_is_left_alone():
    sentence = "the config has no secret key here, and the machine has a token limit"
    assert mask_secrets(sentence) == sentence


@pytest.mark.parametrize("flag", ["--token", "--hf_token", "--push_to_hub_token", "--wandb-api-key", "--password"])
def test_a_flags_secret_is_masked(flag):
    assert mask_secrets(f"run {flag} {HUSH} --lr 1 {flag}='{HUSH} b' x") == f"run {flag} *** --lr 1 {flag}=*** x"


@pytest.mark.parametrize(
    "flag", ["--tokenizer", "--max-tokens", "--id_token", "--json-key", "--calculate-per-token-loss", "--eos-token-id"]
)
def test_model_flags_with_token_or_key_in_their_name_are_not_secret(flag):
    assert not is_secret(flag)
    assert mask_secrets(f"{flag} kept") == f"{flag} kept"


@pytest.mark.parametrize(
    "text",
    [
        f"[env]\nHF_TOKEN = {HUSH}",
        f"[env]\nPLAIN = {HUSH}",
        f"[env]\nPLAIN: {HUSH}",
        f"[env]\n{HUSH}==",
        f'[env]\nPLAIN = "{HUSH}\n',
        f"[env]\nexport PLAIN={HUSH}",
        f'[env]\nPLAIN = ["{HUSH}"]',
        f'[env]\n"PLAIN={HUSH}" = ""',
        f'env = ["PLAIN={HUSH}"]',
        f"env.PLAIN = {HUSH}",
        f"[model]\ntoken = {HUSH}",
        f"[model]\nsource = {TOKEN}",
        f'[train]\nsteps = "{TOKEN}"',
        f'[output]\nwandb = "{HUSH}{"0f" * 16}"',
        f'[model]\nsource = "https://me:{HUSH}@models.example/a"',
        f'[data]\npath = "https://data.example/a.jsonl?token={HUSH}"',
    ],
)
def test_a_mistake_in_a_job_file_is_shown_without_its_secret(xb, text):
    Path("job.toml").write_text(text + "\n")
    for command in (["check"], ["check", "--json"], ["render", "--platform", "cpu"]):
        result = xb(*command, "job.toml")
        assert result.status == 2
        assert "job.toml" in result.out + result.err
        assert HUSH not in result.out + result.err


@pytest.mark.parametrize(
    "assignment",
    [f"env.MY-NAME={HUSH}", f"env.PLAIN {HUSH}", f"env.RANK={HUSH}", f"HF_AUTH={HUSH}", f"model.token={HUSH}", TOKEN],
)
def test_a_bad_option_is_repeated_without_its_secret(xb, assignment):
    result = xb("check", "--set", assignment)
    assert result.status == 2, result.err
    assert "--set" in result.err
    assert HUSH not in result.err


def test_another_trainers_script_is_shown_without_its_secrets(xb):
    Path("run.sh").write_text(
        f"export HF_TOKEN_WRITE={HUSH} HF_AUTH={HUSH} HF_OTHER={TOKEN} TOKENIZERS_PARALLELISM=false\n"
        f"export http_proxy=me:{HUSH}@host:80 HF_ENDPOINT='https://mirror.example/?token={HUSH}'\n"
        f"wandb login {HUSH}{'0f' * 16}\n"
        "torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 2 --hidden-size 8 --num-attention-heads 2 \\\n"
        f"  --seq-length 8 --train-iters 1 --lr 1e-4 --micro-batch-size 1 --token {HUSH} --strange {TOKEN} \\\n"
        f"  --odd {HUSH}{'0f' * 16} --data-path 'https://data.example/a?sig={HUSH}'\n"
    )
    for command in (["import"], ["import", "--json"], ["check"], ["check", "--json"], ["render", "--platform", "cuda"]):
        result = xb(*command, "run.sh")
        assert find_leaked_lines(result) == [], command
    assert 'TOKENIZERS_PARALLELISM = "false"' in xb("import", "run.sh").out


@pytest.mark.parametrize("command", [f"redis-cli -a {HUSH} get length", f"mysql -uroot -p{HUSH} -e x"])
def test_a_command_whose_output_is_unknown_is_named_without_its_arguments(xb, command):
    Path("run.sh").write_text(
        f"LENGTH=$({command})\n"
        "torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 2 --hidden-size 8 --num-attention-heads 2 \\\n"
        "  --seq-length $LENGTH --train-iters 1 --lr 1e-4 --micro-batch-size 1\n"
    )
    for name in ("import", "check"):
        result = xb(name, "run.sh")
        assert f"the value of $({command.split()[0]} ...) is known only" in result.out + result.err
        assert HUSH not in result.out + result.err


def test_an_import_prints_no_secret_that_an_option_or_an_older_script_gives(xb):
    script = xb("render", write_job(env={"PLAIN": "kept"}), "--platform", "cpu").out
    Path("run.sh").write_text(script.replace("[env]\n", f'[env]\nHF_AUTH = "{HUSH}"\n'))
    for form in ([], ["--json"]):
        result = xb("import", "run.sh", "--set", f"env.OBS_SK={HUSH}", *form)
        assert result.status == 0
        assert "kept" in result.out
        assert find_leaked_lines(result) == []


def test_workers_get_every_variable_and_a_runs_folder_only_the_platforms(xb, monkeypatch):
    from xbackend.launch import workers

    given = []
    start_process = workers.start_process

    def start_and_record(work, rank_info, call, variables, pipe):
        given.append(variables)
        return start_process(work, rank_info, call, variables, pipe)

    monkeypatch.setattr(workers, "start_process", start_and_record)
    monkeypatch.setenv("PLAIN", "the shell's")
    variables = SECRETS | {"PLAIN": HUSH, "NCCL_ALGO": "Ring"}

    trained = xb("train", write_job(env=variables), "--platform", "cpu")
    assert trained.status == 0, trained.err
    assert variables.items() <= given[-1].items()
    assert find_leaked_files("run") == []
    assert 'NCCL_ALGO = "Ring"' in Path("run/job.resolved.toml").read_text()
    assert HUSH not in trained.err + xb("report", "run").out

    os.environ.update(given[-1])
    record_event(Path("events.jsonl"), "failure", 1, f"refused {HUSH} by Ring")
    assert json.loads(Path("events.jsonl").read_text())["message"] == "refused *** by Ring"


def test_a_report_hides_the_variables_that_an_older_run_recorded(xb):
    variables = SECRETS | {"PLAIN": f"other-{HUSH[::-1]}", "SHORT": "q7Zx9", "NCCL_ALGO": "Ring"}
    write_run(events=[start(), event("failure", 1, f"401 for {variables['PLAIN']}")], env=variables)
    page = xb("report", "run").out
    assert [value for value in (HUSH, HUSH[::-1], "q7Zx9") if value in page] == []
    assert "Ring" in page


def quote_a_variable():
    """Fail in a worker as a library might, with a variable's value in the message."""
    raise ValueError(f"cannot reach {os.environ['PLAIN']}")


def test_an_error_that_quotes_a_variable_leaves_it_in_no_file_or_message(xb):
    write_job(env={"PLAIN": HUSH})
    failed = train(xb, fault=in_update(1, quote_a_variable, rank=0), status=1)
    assert "cannot reach ***" in failed.err
    assert HUSH not in failed.err
    assert "cannot reach ***" in Path("run/ranks/0.json").read_text()
    assert find_leaked_files("run") == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_PASS", "42"),
        ("ORACLE_CONN", "scott/tiger@orcl"),
        ("CACHE_PASS", "v3"),
        ("API_KEY", "v3"),
        ("SECRET_CACHE_KEY", "v3"),
        ("PASSWORD_ENABLE", "cisco"),
        ("REDIS_CACHE_KEY", f"{HUSH}Zm9vYmFy+/w="),
    ],
)
def test_a_short_password_is_a_secret_and_so_is_a_caches_access_key(name, value):
    assert is_secret(name, value)


@pytest.mark.parametrize(
    "path",
    [
        "sk-telecom_customer_dialogues_2024.jsonl",
        "sk-telecom_customer_dialogues_2024/train",
        "sk-SlovakParliamentaryDebates/*.txt",
        "sk-wikipedia20240101articles.jsonl",
        "hf_Qwen2ForCausalLMConverted",
        "npm_package_readmes_and_docs_2024",
        "LTAI_speech_transcripts_2024",
    ],
)
def test_a_name_that_begins_like_a_token_is_a_path(path):
    file = open_job(write_job(data={"path": path}))
    assert file.job.data.path[0].path == path


@pytest.mark.parametrize("path", ["books:v2@cleaned", TOKEN])
def test_an_existing_path_is_not_secret_and_a_stored_job_loads_after_it_is_deleted(path):
    Path("jobs").mkdir()
    Path(write_job(data={"path": path})).rename("jobs/job.toml")
    with pytest.raises(InputError, match="has a token or a login"):
        open_job("jobs/job.toml")

    Path("jobs", path).touch()
    stored = open_job("jobs/job.toml").job.model_dump(mode="json")
    Path("jobs", path).unlink()
    assert Job.model_validate(stored).data.path[0].path == path
