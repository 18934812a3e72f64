"""Settings and credentials, as each cloud's own tools read them. Every endpoint is on loopback."""

import json
import ssl
import subprocess
from pathlib import Path

import azurite
import proxy as proxies
import pytest
import tensorstore
from support import ROOT, assert_same, make_run, resumed, through

import midrun
from bench import seaweed
from midrun._io.storage import folder_at


def options_of(url):
    return folder_at(url)._connection.cloud.options


@pytest.fixture
def aws_config(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "config").write_text(text)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    return write


def test_a_redirect_to_the_buckets_region_is_followed(url, proxy, monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    region = {"x-amz-bucket-region": "eu-north-1"}

    def as_amazon(request):
        if "/eu-north-1/s3/" not in request.headers["Authorization"]:
            return proxies.error(301, "PermanentRedirect", **region)
        return (200, region, b"") if (request.command, request.path) == ("HEAD", f"/{seaweed.BUCKET}") else None

    proxy.intercept = as_amazon
    assert make_run(url, [1]) == [1] and resumed(url) == 1


@pytest.mark.parametrize(
    ("config", "endpoint"),
    [
        ("region = eu-west-1", "https://bucket.s3.eu-west-1.amazonaws.com"),
        ("region = eu-west-1\ns3 =\n  addressing_style = path", "https://s3.eu-west-1.amazonaws.com"),
        ("region = cn-north-1", "https://bucket.s3.cn-north-1.amazonaws.com.cn"),
        ("region = us-east-2\nuse_fips_endpoint = true", "https://bucket.s3-fips.us-east-2.amazonaws.com"),
        ("endpoint_url = http://localhost:9\ns3 =\n  addressing_style = virtual", "http://bucket.localhost:9"),
        ("services = own\n[services own]\ns3 =\n  endpoint_url = http://localhost:9", "http://localhost:9"),
    ],
)
def test_the_address_is_that_of_the_profile(aws_config, monkeypatch, config, endpoint):
    """No request is made."""
    monkeypatch.delenv("AWS_ENDPOINT_URL"), monkeypatch.delenv("AWS_REGION")
    aws_config(f"[default]\n{config}\n")
    options = options_of("s3://bucket/run")
    assert (options["endpoint"], bool(options["virtual_hosted_style_request"])) == (endpoint, "//bucket." in endpoint)


def test_a_private_ca(url, server, aws_config, tmp_path, monkeypatch):
    def certificate(name, *options):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem", "-subj", f"/CN={name}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run(["openssl", "req", "-x509", *key, *files, *options], check=True, capture_output=True)

    certificate("ca")
    signed = ["-CA", tmp_path / "ca.pem", "-CAkey", tmp_path / "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    certificate("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with proxies.running(server.port, tls) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{relay.server_port}")
        with pytest.raises(midrun.CheckpointError, match="not trusted.*AWS_CA_BUNDLE"):
            midrun.Checkpointer(url, timeout=0.5).steps()
        aws_config(f"[default]\nca_bundle = {tmp_path / 'ca.pem'}\n")
        assert through(url, 1) == 1
        aws_config("")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert through(url, 2) == 2


def test_a_profile_gives_keys_and_endpoint(server, url, monkeypatch, aws_config):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(midrun.CheckpointError, match="no AWS credentials"):
        midrun.load(url)
    aws_config(
        f"[profile lab]\naws_access_key_id = {seaweed.KEY}\naws_secret_access_key = {seaweed.SECRET}\n"
        f"endpoint_url = {server.environment['AWS_ENDPOINT_URL']}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(midrun.CheckpointError, match=r"profile \(other\) could not be found"):
        midrun.load(url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Before any request, so that none can leave this machine.
    assert options_of(url)["endpoint"] == server.environment["AWS_ENDPOINT_URL"]
    assert through(url, 5) == 5


def test_google_takes_a_file_for_workload_identity_federation(tmp_path, monkeypatch):
    def answer(request):
        if request.path == "/token":
            return 200, {}, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
        return 200, {}, b"<ListBucketResult></ListBucketResult>"

    with proxies.running(None) as mock:
        mock.intercept, home = answer, f"http://127.0.0.1:{mock.server_port}"
        (tmp_path / "subject").write_text("dummy")
        account = {
            "type": "external_account",
            "audience": "dummy",
            "subject_token_type": "jwt",
            "token_url": f"{home}/token",
        }
        (tmp_path / "key.json").write_text(
            json.dumps(account | {"credential_source": {"file": str(tmp_path / "subject")}})
        )
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", home)
        assert midrun.Checkpointer("gs://bucket/run", timeout=1).steps() == []
    assert mock.requests[-1].headers["Authorization"] == "Bearer exchanged"


@pytest.mark.parametrize("way", ["az's variables", "az's file", "obstore's variables"])
def test_azure_settings(azure_endpoint, tmp_path, monkeypatch, way):
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(tmp_path))
    settings = {"account": azurite.ACCOUNT, "key": azurite.KEY, "service_endpoint": azure_endpoint}
    if way == "az's file":
        lines = "".join(f"{name} = {value}\r\n" for name, value in settings.items())
        (tmp_path / "config").write_text(f"[storage]\r\n{lines}", "utf-8-sig")
        settings = {}
    elif way == "obstore's variables":
        settings = {"account_name": azurite.ACCOUNT, "account_key": azurite.KEY, "endpoint": azure_endpoint}
        monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
    for name, value in settings.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name.upper()}", value)
    assert through(f"az://{azurite.CONTAINER}/{tmp_path.name}", 5) == 5


def test_an_orbax_checkpoint_is_read_from_the_profiles_endpoint(server, url, aws_config, monkeypatch):
    sample, prefix = ROOT / "tests/samples/orbax", url.split("/", 3)[3]
    for file in filter(Path.is_file, sample.rglob("*")):
        key = f"{prefix}/{file.relative_to(sample)}"
        server.client().put_object(Bucket=seaweed.BUCKET, Key=key, Body=file.read_bytes())
    endpoint = server.environment["AWS_ENDPOINT_URL"]
    aws_config(f"[default]\nregion = eu-west-1\nendpoint_url = {endpoint}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL"), monkeypatch.delenv("AWS_REGION")
    expected, real = midrun.load(sample), tensorstore.open

    def open_on_loopback(spec, **options):
        # Before any request, so that none can leave this machine.
        assert (spec["kvstore"].get("endpoint"), spec["kvstore"].get("aws_region")) == (endpoint, "eu-west-1")
        return real(spec, **options)

    monkeypatch.setattr(tensorstore, "open", open_on_loopback)
    assert options_of(url)["endpoint"] == endpoint
    assert_same(midrun.load(url), expected)
