"""What counts as a secret, and what does not."""

import pytest

from pytest_ortrocm.launch.logs import tail
from pytest_ortrocm.redaction import redactor


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hf_abcdefgh"),
        ("SYSTEM_ACCESSTOKEN", "abcdef123"),
        ("db_password", "hunter2"),
        ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        ("AZURE_BLOB_SAS_TOKEN", "sv=2020&sig=abc%2Bdef"),
    ],
)
def test_a_secret_variable_is_hidden(name, value):
    assert redactor({name: value})(f"got {value}.") == "got ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("USE_TOKEN", "1"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "bert-base-uncased"),
        ("MAX_TOKENS", "100000"),
        ("AUTH", "disabled"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/account.json"),
        ("TOKEN_FILE", "token.txt"),
        ("GIT_AUTHOR_NAME", "somebody"),
        ("API_KEY", ""),
    ],
)
def test_a_setting_is_left_alone(name, value):
    text = f"1 failed: {value} at ssh://git@host:22/x?page=2"
    assert redactor({name: value})(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.zip", "https://me:***@host/a.zip"),
        (f"https://{'t' * 30}@host/a", "https://***@host/a"),
        ("'https://host/a?sv=1&sig=Zm9v%3D&x=2'", "'https://host/a?sv=1&sig=***&x=2'"),
        ("GET /a?X-Amz-Signature=abc failed", "GET /a?X-Amz-Signature=*** failed"),
        ("{'Authorization': 'Bearer a.b.c'}", "{'Authorization': 'Bearer ***'}"),
    ],
)
def test_credentials_in_any_url_or_header_are_hidden(text, shown):
    assert redactor({})(text) == shown


def test_a_secret_is_hidden_however_it_is_spelled():
    key = "first-line-of-the-key\nsecond-line-of-the-key"
    redact = redactor({"SSH_KEY": key, "A_TOKEN": "a/b c+d", "B_TOKEN": "a/b c+d-more", "PROXY": "http://u:letmein@h"})
    assert redact(f"{key!r} E second-line-of-the-key a%2Fb%20c%2Bd a/b c+d-more letmein") == "'***' E *** *** *** ***"


@pytest.mark.parametrize(("log", "kept"), [("a\nSECRET b\nc", "c"), ("a\nSECRET b c", "b c"), ("a\nSECRETxbxc", "")])
def test_the_end_of_a_log_starts_with_no_half_word(tmp_path, log, kept):
    (tmp_path / "log").write_text(log)
    assert tail(tmp_path / "log", 7).partition("\n")[2] == kept
