import shlex

import pytest

from safeclient.probe._collect.redact import redact_command, redact_source


@pytest.mark.parametrize(
    "command",
    [
        "train --secret-key hunter2 --lr 1",
        "train --Password='two hunter2 words'",
        "train --hf_token hunter2",
        "train --apiKey hunter2",
        "train storage.secret_access_key=hunter2",
        "env AWS_SESSION_TOKEN=hunter2 python",
        "train --db postgres://me:hunter2@host/db",
        "train s3://key:hun/hunter2@bucket/data",
        "git clone https://hunter2@host/repo",
        "train 'https://host/a?X-Amz-Signature=hunter2&x=1'",
        "train 'https://host/a?sv=1&sig=hunter2'",
        """train --options '{"aws_secret_access_key": "hunter2"}'""",
        "sh -c 'export WANDB_API_KEY=hunter2; train --token hunter2'",
        "curl -H 'Authorization: Bearer hunter2' -u me:hunter2",
        "train --opts S3.SECRET_KEY hunter2",
        "sh -c 'aws configure set aws_secret_access_key hunter2; train'",
        "train --privateKey hunter2 --creds me:hunter2 'AccountName=a;AccountKey=hunter2'",
        "curl -H 'Cookie: session=hunter2'",
        "train hf_hunter2aaaaaaaaaaaaaaaaaaaaa",
    ],
)
def test_credentials_are_masked(command):
    masked = redact_command(shlex.split(command))
    assert "hunter2" not in masked
    assert "***" in masked
    assert masked.split()[0] == command.split()[0]


def test_ordinary_arguments_are_kept():
    command = "python -u make_key.py 3 --max-tokens 5 --tokenizer t5 --monkey 1 s3://b/k@2 'a b'"
    assert redact_command(shlex.split(command)) == command


def test_huge_command_lines_are_cut():
    assert len(redact_command(["x" * 100_000, *["-key-" * 900] * 5000])) < 2100


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('kept.append(batch["image"])', 'kept.append(batch["image"])'),
        ('s = boto3.Session("id", "hunter2")', 's = boto3.Session("***", "***")'),
        ("get(url, password='it\\'s')", "get(url, password='***')"),
        ('make("wJalrXUtnFEMI/K7MDENG")  # or hunter2', 'make("***")'),
        ('FTP(host, "b#b", "hunter2")# or hunter3', 'FTP(host, "b#b", "***")'),
        ('key = os.environ.get("API_KEY", "hunter2")', 'key = os.environ.get("API_KEY", "***")'),
        ('environ["AWS_SECRET_KEY"] = "hunter2"', 'environ["AWS_SECRET_KEY"] = "***"'),
        ("login(os.getenv('HF_TOKEN') or 'hunter2')", "login(os.getenv('HF_TOKEN') or '***')"),
        ('if "HF_TOKEN" not in os.environ:', 'if "HF_TOKEN" not in os.environ:'),
        ('os.getenv("wJalr/K7MD+ENG")', 'os.getenv("***")'),
        ('secrets.get("hunter2")', 'secrets.get("***")'),
        ('make(1, "a long string that is cut o', 'make(1, "***'),
        ('post(url, data="""{"word": "hunter2"}""")', 'post(url, data="""***""")'),
    ],
)
def test_a_source_line_loses_the_strings_that_may_be_credentials(line, shown):
    assert redact_source(line) == shown
