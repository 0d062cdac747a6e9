import time

import pytest
from support import history, run_script, trident

from trident_flows.profiling.fingerprint import source_from_text

SECRET = "hunter2"
# Put together here, so that no scanner takes this file for a leak.
SHAPES = [
    "AKIA" + "Q" * 16,
    "ghp_" + "a" * 36,
    "sk-" + "x" * 30,
    "9f86d081884c7d659a2feaa0c55ad015",
]
SHAPES += ["-----BEGIN RSA PRIVATE" + " KEY-----\\nabc", "eyJ" + "a" * 12 + ".bbb.ccc"]


@pytest.mark.parametrize(
    "code",
    [
        "password = '{}'",
        "DB_PASS: str = b'{}'",
        "self.apiKey = '{}'",
        "STRIPE_KEY = '{}'",
        "user, pwd = 'me', '{}'",
        "connect(host='db', passwd='{}')",
        "def f(x, token='{}'): pass",
        "def f(*, aws_secret_access_key='{}'): pass",
        "headers = {{'Authorization': 'Bearer {}'}}",
        "headers = {{'X-Api-Key': f'{{prefix}}{}'}}",
        "os.environ['PGPASSWORD'] = '{}'",
        "x = os.getenv('API_TOKEN', '{}')",
        "requests.get(url, auth=('me', '{}'))",
        "smtp.login('me', '{}')",
        "if password == '{}': pass",
        "url = 'postgresql://me:{}@db/x'",
        "url = f'postgresql://{{user}}:{}@{{host}}/x'",
        "url = 'https://host/x?a=1&access_token={}&b=2'",
        "dsn = 'Server=db;Password={};'",
        "run(['tool', '--password', '{}'])",
        "sql = \"create user x with password '{}'\"",
        "x = 1  # the password is {}",
        "#!/bin/bash\nexport API_KEY={}\nsrun python fit.py",
        "user: me\npassword: {}",
        "PGPASSWORD={}",
        "<password>{}</password>",
        "aws configure set aws_secret_access_key {}",
        "setenv DB_PASSWORD {}",
        "docker login -u me -p {}",
        "echo {} | docker login --password-stdin",
        "redis-cli -h db -a {}",
        "lftp -u me,{} host",
        'String password = new String("{}");',
        "url = 'jdbc:oracle:thin:scott/{}@db:1521:x'",
        "run(['mysql', '-u', 'root', '-p{}'])",
        "tool run --token {} --fast",
        "curl -u me:{} https://host",
        "mysql -u me -p{} db",
        "config:\n  - secret: '{}' $x",
    ],
)
def test_a_named_secret_reaches_neither_the_text_nor_the_hash(code):
    source = source_from_text(code.format(SECRET))
    assert SECRET not in source.text
    assert source == source_from_text(code.format("rotated"))


@pytest.mark.parametrize("secret", SHAPES)
@pytest.mark.parametrize("code", ["call('{}')", "echo run it {}"])
def test_a_secret_is_known_by_its_shape(code, secret):
    assert secret[-10:] not in source_from_text(code.format(secret)).text


@pytest.mark.parametrize(
    "code",
    [
        "generate(max_tokens=4096, tokenizer='bert-base-uncased')",
        "frame.groupby(key='city').pipe(f, sort_key='day', author='x')",
        "read('/data/warehouse/2024/events_by_customer.parquet', chunksize=1000)",
        "load('sentence-transformers/all-MiniLM-L6-v2')",
    ],
)
def test_what_bears_on_memory_is_kept(code):
    assert source_from_text(code).text == code


@pytest.mark.parametrize(
    "piece",
    ["a", "a=", "token=", "://a:", "eyJ", "mysql ", "--a ", "a_", "echo ", "login ", "1a", "'"],
)
def test_long_odd_text_takes_no_long_time(piece):
    started = time.process_time()
    source_from_text("$ " + piece * 30_000)
    assert time.process_time() - started < 5


SCRIPT = f"""
    import json
    TOKEN = "{SECRET}"

    def helper():
        return json.dumps(TOKEN)

    @trident_task
    def job():
        return helper()

    assert "{SECRET}" in job()
"""


def test_a_tasks_source_is_stored_without_its_secrets(tmp_path, store_path):
    run_script(tmp_path, SCRIPT)
    exported = trident("export").stdout
    assert all(part in exported for part in ("import json", "def helper", "TOKEN = 'REDACTED'"))
    files = [path for path in store_path.parent.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_storing_source_can_be_turned_off(tmp_path, store_path, monkeypatch):
    monkeypatch.setenv("TRIDENT_STORE_SOURCE", "false")
    run_script(tmp_path, SCRIPT)
    (tmp_path / "in.csv").write_text("task,submit,end,peak_memory_bytes,code\na,1,2,3,helper()")
    trident("import", tmp_path / "in.csv")
    assert all(past.fingerprint for past in history())
    assert b"helper" not in store_path.read_bytes()
