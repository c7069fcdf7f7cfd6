"""Keys come from wherever the AWS CLI finds them, and are renewed. Every service is on loopback."""

import calendar
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from hashlib import sha1

import psutil
import pytest
from support import identity, loopback, stored
from support.identity import ROLE, serving
from support.stored import shown

from shardeck import Corpus, DataLoader, MixtureSampler, Sequences

SECRET = "0pen5esame"


@pytest.fixture(autouse=True)
def configure(store, tmp_path, monkeypatch):
    """Takes the environment's keys away. It gives a function that writes AWS's config file."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.server_endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", store.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return lambda *lines: (tmp_path / "config").write_text("\n".join(lines))


def new_keys(store, seconds=3600):
    return identity.keys_for(store.provider.token(seconds), store.server_endpoint)


def as_settings(keys):
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    return dict(zip(names, [keys[key] for key in list(keys)[1:4]], strict=True))


def as_lines(keys):
    return "\n".join(f"{name} = {value}" for name, value in as_settings(keys).items())


def wait_until_refused(keys):
    expiry = calendar.timegm(time.strptime(keys["Expiration"], "%Y-%m-%dT%H:%M:%SZ"))
    time.sleep(max(expiry + 0.1 - time.time(), 0))


def reads(bucket, **options):
    corpus = Corpus(bucket.url("web"), storage_options=options)
    return stored.documents(corpus) == stored.right_documents()


@pytest.mark.slow
def test_workers_read_on_through_five_expiries(
    store, web_folder, tmp_path, configure, capfd, caplog
):
    def loader(corpora, **options):
        mix = MixtureSampler([Sequences(each, 16, shuffle="cuts") for each in corpora], [1, 1])
        return DataLoader(mix.concat(), 4, sampler=mix, **options)

    life, log, near = 3, tmp_path / "keys", Corpus(web_folder / "web")
    url = store.bucket(web_folder).url("web")
    stored.opened(store, url).save(tmp_path / "web.corpus")
    with store.provider.token_file(tmp_path / "token", life) as token:
        command = store.provider.credential_process(store.server_endpoint, life, log)
        configure(
            *("[profile process]", f"credential_process = {command}"),
            *("[profile web]", f"role_arn = {ROLE}", f"web_identity_token_file = {token}"),
        )
        profiles = ({"profile": name} for name in ("process", "web"))
        far = [Corpus(tmp_path / "web.corpus", storage_options=each) for each in profiles]
        assert far[0][0].tolist() == near[0].tolist()  # A forked worker starts with these keys.
        ways = [{"num_workers": 1, "multiprocessing_context": way} for way in ("fork", "spawn")]
        loaders = [loader([near, near]), *(loader(far, read_ahead=2, **way) for way in ways)]
        steps, began = zip(*loaders, strict=True), None
        while began is None or time.monotonic() - began < 5 * (life + 0.5):
            right, *found = stored.taken(next(steps), 3)
            assert found == [right, right]
            began = began or time.monotonic()
            time.sleep(0.05)
        del steps  # which ends the workers
    issued, signers = identity.logged_keys(log), store.proxy.counts().signers.keys()
    of_process = {keys["AccessKeyId"] for keys in issued}
    assert min(len(signers & of_process), len(signers - of_process)) >= 2 * 5
    with pytest.raises(PermissionError):
        Corpus(url, storage_options=as_settings(issued[0]))
    things = [*far, *loaders, *(each.state_dict() for each in loaders)]
    kept = repr([things, list(map(pickle.dumps, things)), capfd.readouterr(), caplog.text])
    assert not [text for keys in issued for text in as_settings(keys).values() if text in kept]


def test_a_profile_gives_keys_and_an_endpoint(store, web_bucket, tmp_path, configure, monkeypatch):
    keys = new_keys(store)
    (tmp_path / "credentials").write_text(f"[lab]\n{as_lines(keys)}")
    configure("[profile lab]", "region = us-east-1", f"endpoint_url = {store.endpoint}")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Were the profile's endpoint passed over, the request would end at this closed port.
    closed = loopback.closed_url()
    assert reads(web_bucket, proxy_url=closed, proxy_excludes="127.0.0.1", retry_seconds=0)
    assert list(store.proxy.counts().signers) == [keys["AccessKeyId"]]


def test_the_environments_keys_win_over_its_profile_but_not_over_the_options(
    store, web_bucket, configure, monkeypatch
):
    keys = new_keys(store)
    configure("[profile lab]", as_lines(keys))
    for name, value in (store.environment | {"AWS_PROFILE": "lab"}).items():
        monkeypatch.setenv(name, value)
    assert reads(web_bucket)
    assert reads(web_bucket, profile="lab")
    assert list(store.proxy.counts().signers) == [loopback.ACCESS_KEY_ID, keys["AccessKeyId"]]


def test_a_role_is_assumed(store, web_bucket, configure):
    configure(
        *("[default]", f"role_arn = {ROLE}", "source_profile = root", "[profile root]"),
        f"aws_access_key_id = {loopback.ACCESS_KEY_ID}",
        f"aws_secret_access_key = {loopback.SECRET_ACCESS_KEY}",
    )
    assert reads(web_bucket)
    assert loopback.ACCESS_KEY_ID not in store.proxy.counts().signers


def test_single_sign_on(store, web_bucket, tmp_path, configure, monkeypatch):
    def portal(request):
        assert request.headers["x-amz-sso_bearer_token"] == SECRET
        keys = {name[0].lower() + name[1:]: value for name, value in new_keys(store).items()}
        keys["expiration"] = int(time.time() + 3600) * 1000
        return 200, json.dumps({"roleCredentials": keys}).encode()

    configure(
        *("[default]", "sso_session = lab", "sso_account_id = 0", "sso_role_name = reader"),
        *("[sso-session lab]", "sso_start_url = http://127.0.0.1", "sso_region = us-east-1"),
    )
    with serving(portal) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", endpoint)
        with pytest.raises(PermissionError, match="SSO Token"):
            reads(web_bucket, retry_seconds=0)
        (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
        token = {"accessToken": SECRET, "expiresAt": "2999-01-01T00:00:00Z"}
        (cache / f"{sha1(b'lab').hexdigest()}.json").write_text(json.dumps(token))
        assert reads(web_bucket)


def test_a_containers_keys_and_a_missing_file_under_them(store, web_bucket, monkeypatch):
    keys = new_keys(store)
    with serving(
        lambda _: (200, json.dumps(keys | {"Token": keys["SessionToken"]}).encode())
    ) as url:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
        assert reads(web_bucket)
        with pytest.raises(FileNotFoundError) as caught:
            Corpus(web_bucket.url("books.npy"))
    assert "keys" not in str(caught.value)


@pytest.mark.slow
def test_a_token_service_that_fails_is_asked_again(store, web_bucket, tmp_path, monkeypatch):
    def service(request):
        if codes:
            error = f"<Error><Code>{codes.pop()}</Code><Message>{SECRET}</Message></Error>"
            return 400, f"<ErrorResponse>{error}</ErrorResponse>".encode()
        keys = "".join(f"<{name}>{value}</{name}>" for name, value in new_keys(store).items())
        result = "AssumeRoleWithWebIdentityResult"
        return 200, f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>".encode()

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    (tmp_path / "token").write_text("a-dummy-token")
    stored.opened(store, web_bucket.url("web")).save(tmp_path / "web.corpus")
    with serving(service) as endpoint:
        options = {"role_arn": ROLE, "web_identity_token_file": tmp_path / "token"}
        options["endpoint_url_sts"], codes = endpoint, ["IDPCommunicationError", "Throttling"]
        with pytest.raises(PermissionError, match="answered HTTP 400 Throttling") as caught:
            reads(web_bucket, retry_seconds=0, **options)
        assert SECRET not in shown(caught.value)
        codes += ["InvalidIdentityToken", "Throttling"]
        corpus = Corpus(tmp_path / "web.corpus", storage_options=options)
        assert (stored.documents(corpus), codes) == (stored.right_documents(), [])


@pytest.mark.slow
def test_keys_that_are_replaced_with_no_expiry_given(
    store, web_bucket, web_folder, tmp_path, monkeypatch
):
    def give(keys):
        (tmp_path / "credentials").write_text(f"[file]\n{as_lines(keys)}")
        for name, value in as_settings(keys).items():
            monkeypatch.setenv(name.upper(), value)

    stored.opened(store, web_bucket.url("web")).save(tmp_path / "web.corpus")
    give(first := new_keys(store, 6))
    corpora = (
        Corpus(tmp_path / "web.corpus", storage_options=o) for o in ({"profile": "file"}, {})
    )
    of_file, of_variables = (iter(stored.loader(each, read_ahead=0)) for each in corpora)
    right = stored.right_batches(web_folder, 3)
    assert stored.taken(of_variables, 1) == stored.taken(of_file, 1) == right[:1]
    wait_until_refused(first)
    with pytest.raises(PermissionError, match="The keys came from AWS_ACCESS_KEY_ID"):
        next(of_variables)
    (agent := threading.Timer(2, give, [new_keys(store)])).start()  # as an agent that is late
    assert stored.taken(of_file, 2) == right[1:]
    agent.join()
    with monkeypatch.context() as elsewhere:  # These keys are for another store.
        elsewhere.setenv("AWS_ENDPOINT_URL_S3", loopback.closed_url())
        with pytest.raises(PermissionError, match="credentials"):
            next(of_variables)
    assert stored.taken(of_variables, 2) == right[1:]


def script(folder, code):
    (folder / "keys.py").write_text(code)
    return f"credential_process = {sys.executable} -S {folder / 'keys.py'}"


def test_keys_are_found_once_for_all_corpora_and_forked_workers(
    store, web_bucket, tmp_path, configure
):
    command = store.provider.credential_process(store.server_endpoint, 3600, tmp_path / "keys")
    configure("[default]", f"credential_process = {command}")
    corpora = [Corpus(web_bucket.url("web")) for _ in range(3)]
    next(iter(stored.loader(corpora[2], num_workers=2, multiprocessing_context="fork")))
    assert len(identity.logged_keys(tmp_path / "keys")) == 1


def test_denied_access_ends_though_each_run_gives_new_keys(store, web_bucket, tmp_path, configure):
    keys = "dict(Version=1, AccessKeyId=uuid.uuid4().hex, SecretAccessKey='wrong')"
    configure("[default]", script(tmp_path, f"import json, uuid; print(json.dumps({keys}))"))
    with pytest.raises(PermissionError, match="access is denied"):
        Corpus(web_bucket.url("web.idx"))
    assert len(store.proxy.counts().signers) == 2


ROOT = f"aws_access_key_id = a\naws_secret_access_key = {SECRET}"


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ("", {}, "No keys were found .* in the profile default"),
        ("", {"profile": "typo"}, r"profile \(typo\) could not be found"),
        (f"[default\n{ROOT}", {}, "Unable to parse config file: .*, line 1: it must be"),
        (f"import sys; sys.exit('{SECRET}')", {}, "credential_process failed"),
        (f"print('{SECRET}')", {}, "other than JSON"),
        (f"[default]\n{ROOT}\n{SECRET}", {}, "line 4"),
        (f"[default]\nrole_arn={ROLE}\nsource_profile=default\nmfa_serial=1\n{ROOT}", {}, "MFA"),
    ],
)
def test_a_source_that_fails_is_named_and_its_words_are_not_shown(
    store, web_bucket, tmp_path, configure, capfd, config, options, words
):
    configure(*(["[default]", script(tmp_path, config)] if "(" in config else [config]))
    with pytest.raises(PermissionError, match=words) as caught:
        reads(web_bucket, retry_seconds=0, **options)
    assert SECRET not in shown(caught.value) + repr(capfd.readouterr())
    assert "may not be listed" not in str(caught.value)
    assert store.proxy.counts().requests == 0


@pytest.mark.slow
def test_a_credential_process_that_hangs_ends_with_the_run(web_bucket, tmp_path, configure):
    code = f"import os, time; os.symlink(str(os.getpid()), '{tmp_path}/id'); time.sleep(600)"
    configure("[default]", script(tmp_path, code))
    command = [sys.executable, "-m", "shardeck", "corpus", web_bucket.url("web")]
    with subprocess.Popen(command) as run:
        while not (tmp_path / "id").is_symlink():
            assert run.poll() is None
            time.sleep(0.05)
        hanging = psutil.Process(int(os.readlink(tmp_path / "id")))
        run.kill()
    with suppress(psutil.NoSuchProcess):
        while hanging.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < hanging.create_time() + 25  # The helper's own limit is 30 s.
            time.sleep(0.05)


def test_half_a_key_is_refused(web_bucket):
    with pytest.raises(ValueError, match="only one of access_key_id and secret_access_key"):
        reads(web_bucket, access_key_id="a")
