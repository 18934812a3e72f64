"""Connecting to each cloud, with the credentials and settings that its own tools would use."""

import configparser
import os
import re
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore.store import AzureStore, GCSStore, S3Store

from midrun._errors import CheckpointError
from midrun._io.storage.bucket import Bucket
from midrun._io.storage.connection import LONGEST_REQUEST, Connection
from midrun._io.storage.folder import S3Address

# obstore reads these from variables such as AZURE_ALLOW_HTTP, but only if it is given no client option at all.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only", "user_agent"),
    *("pool_idle_timeout", "pool_max_idle_per_host", "proxy_url", "proxy_ca_certificate", "proxy_excludes", "timeout"),
)


def bucket_at(url: str, timeout: float) -> Bucket:
    """Return the folder at a URL, making no request. A failing request is retried for up to `timeout` seconds."""
    scheme, _, rest = url.partition("://")
    name, _, prefix = rest.rstrip("/").partition("/")
    if not name or (prefix and {"", ".", ".."} & set(prefix.split("/"))):
        raise ValueError(f"{url} is not of the form {scheme}://bucket/folder, with no empty, '.' or '..' parts.")
    try:
        connection = Connection({"s3": _Amazon, "gs": _Google, "az": _Azure}[scheme](name), timeout)
    except CheckpointError:
        raise
    except Exception as error:
        reason = str(error).partition("Debug source:")[0].strip().rstrip(".")
        raise CheckpointError(f"Could not connect to {url}: {reason}. Check the cloud's settings.") from error
    return Bucket(connection, f"{scheme}://{name}", prefix)


class _Cloud:
    """One bucket's settings, resolved once. It implements `connection.Cloud`."""

    prefix: str  # of its environment variables
    store_class: Any  # obstore's class

    def __init__(self, bucket: str) -> None:
        self.bucket, self.ca_bundle = bucket, _env("REQUESTS_CA_BUNDLE")
        self.options: dict[str, Any] = self.configure()
        self._client: dict[str, Any] = {"timeout": timedelta(seconds=LONGEST_REQUEST)}
        self._client |= {key: value for key in _CLIENT_OPTIONS if (value := _env(f"{self.prefix}_{key.upper()}"))}
        if (self.options.get("endpoint") or self.options.get("base_url") or "").startswith("http://"):
            self._client["allow_http"] = True
        if self.ca_bundle:
            bundle = Path(self.ca_bundle).expanduser()
            files = sorted(bundle.glob("*.[0-9]")) if bundle.is_dir() else [bundle]  # as `c_rehash` names them
            self._client["root_certificate"] = b"\n".join(file.read_bytes() for file in files)

    def configure(self) -> dict[str, Any]:
        """Return the keyword arguments for `store_class`. obstore also reads its own environment variables."""
        return {}

    def store(self, retry_seconds: float, answer_seconds: float | None) -> Any:
        retries = {
            "retry_timeout": timedelta(seconds=retry_seconds),
            "max_retries": 10_000,
            "backoff": {"max_backoff": timedelta(seconds=min(max(retry_seconds / 5, 0.2), 5))},
        }
        options = {key: value for key, value in self.options.items() if value}
        client = self._client | ({"read_timeout": timedelta(seconds=answer_seconds)} if answer_seconds else {})
        return self.store_class(self.bucket, client_options=client, retry_config=retries, **options)

    def find_region(self) -> bool:
        return False

    def s3_address(self) -> S3Address | None:
        return None


class _Amazon(_Cloud):
    """botocore reads the settings, since obstore knows neither profiles nor single sign-on."""

    prefix, store_class = "AWS", S3Store

    def configure(self) -> dict[str, Any]:
        import botocore.session
        from botocore.config import Config
        from obstore.auth.boto3 import Boto3CredentialProvider

        session, is_public = botocore.session.Session(), _env_flag("AWS_SKIP_SIGNATURE")
        session.get_scoped_config()  # raises if the profile does not exist
        if not is_public and session.get_credentials() is None:
            raise CheckpointError(
                f"Found no AWS credentials for s3://{self.bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE; or, for a public bucket, AWS_SKIP_SIGNATURE=true."
            )
        self._session, self._config = session, Config(signature_version=botocore.UNSIGNED) if is_public else None
        self.ca_bundle = session.get_config_variable("ca_bundle") or self.ca_bundle
        # botocore renews temporary keys ten minutes before they run out.
        provider = None if is_public else Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
        return {"credential_provider": provider} | self._options_for_region(_env("AWS_REGION"))

    def _options_for_region(self, region: str | None) -> dict[str, Any]:
        """Have botocore work out the endpoint. With no `region`, it takes the profile's."""
        given = None if _env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") else _env("AWS_ENDPOINT")
        self._s3 = self._session.create_client("s3", region, endpoint_url=given, config=self._config)
        endpoint, style = urlsplit(self._s3.meta.endpoint_url), (self._s3.meta.config.s3 or {}).get("addressing_style")
        region = self._s3.meta.region_name.replace("aws-global", "us-east-1")
        is_ordinary = endpoint.netloc in ("s3.amazonaws.com", f"s3.{region}.amazonaws.com")
        self._address = S3Address(region, None if is_ordinary else endpoint.geturl())
        is_amazon = re.fullmatch(r"s3[-.\w]*\.amazonaws\.com(\.cn)?", endpoint.netloc)
        is_virtual = style == "virtual" or (style != "path" and is_amazon and "." not in self.bucket)
        if is_amazon and (self.bucket.endswith("--x-s3") or _env_flag("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")):
            return {"region": region}  # obstore builds these addresses itself
        if is_virtual:
            endpoint = endpoint._replace(netloc=f"{self.bucket}.{endpoint.netloc}")
        url = endpoint.geturl()
        return {
            "region": region,
            "endpoint": url,
            "aws_endpoint_url_s3": url,
            "virtual_hosted_style_request": is_virtual,
        }

    def s3_address(self) -> S3Address | None:
        return self._address

    def find_region(self) -> bool:
        """Amazon's tools follow a redirect to the bucket's region, and obstore does not."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            answer = self._s3.head_bucket(Bucket=self.bucket)
        except ClientError as error:  # even an error response names the region
            answer = error.response
        except BotoCoreError:
            return False
        if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
            self.options |= self._options_for_region(region)
        return bool(region)


class _Google(_Cloud):
    """google-auth finds the credentials, since obstore parses only two kinds of file."""

    prefix, store_class = "GOOGLE", GCSStore

    def configure(self) -> dict[str, Any]:
        emulator = _env("STORAGE_EMULATOR_HOST")
        options: dict[str, Any] = {"base_url": emulator and (emulator if "://" in emulator else f"http://{emulator}")}
        obstore_variables = (
            "GOOGLE_SERVICE_ACCOUNT",
            "GOOGLE_SERVICE_ACCOUNT_PATH",
            "GOOGLE_SERVICE_ACCOUNT_KEY",
            "SERVICE_ACCOUNT",
        )
        if _env(*obstore_variables, "GOOGLE_BEARER_TOKEN") or _env_flag("GOOGLE_SKIP_SIGNATURE"):
            return options
        if emulator and not _env("GOOGLE_APPLICATION_CREDENTIALS"):
            return options | {"skip_signature": True}
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        return options | {"credential_provider": GoogleCredentialProvider(credentials)}


class _Azure(_Cloud):
    """The variables and the configuration file of `az storage`, and its login."""

    prefix, store_class = "AZURE", AzureStore

    def configure(self) -> dict[str, Any]:
        home, file = Path(_env("AZURE_CONFIG_DIR") or "~/.azure").expanduser(), configparser.RawConfigParser()
        file.read(home / "config", "utf-8-sig")

        def setting(name: str) -> str | None:
            return _env(f"AZURE_STORAGE_{name.upper()}") or file.get("storage", name, fallback=None)

        if _env("AZURE_STORAGE_ACCOUNT_NAME") or _env_flag("AZURE_STORAGE_USE_EMULATOR"):  # obstore's names win
            options = {"account_key": _env("AZURE_STORAGE_KEY")}
        elif text := setting("connection_string"):
            options = _from_connection_string(text)
        else:
            options = {
                "account_name": setting("account"),
                "account_key": setting("key"),
                "sas_key": setting("sas_token"),
            }
            options["endpoint"] = setting("service_endpoint")
        secrets = (name for name in os.environ if re.fullmatch(r"AZURE_\w*(KEY|TOKEN|CLIENT_ID|SKIP_SIGNATURE)", name))
        has_secret = options.get("account_key") or options.get("sas_key") or any(secrets)
        is_logged_in = (home / "azureProfile.json").exists() and shutil.which("az") is not None
        return options | {"use_azure_cli": is_logged_in and not has_secret}


def _from_connection_string(text: str) -> dict[str, Any]:
    fields = {key.strip().lower(): value.strip() for key, _, value in (part.partition("=") for part in text.split(";"))}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if not endpoint and not account:
        raise ValueError("the connection string has neither AccountName nor BlobEndpoint")
    suffix, protocol = fields.get("endpointsuffix", "core.windows.net"), fields.get("defaultendpointsprotocol", "https")
    return {
        "account_name": account or urlsplit(endpoint or "").netloc.partition(".")[0],
        "account_key": fields.get("accountkey"),
        "sas_key": fields.get("sharedaccesssignature"),
        "endpoint": (endpoint or f"{protocol}://{account}.blob.{suffix}").rstrip("/"),
    }


def _env(*variables: str) -> str | None:
    """The value of the first of these environment variables that is set and not empty."""
    return next(filter(None, map(os.environ.get, variables)), None)


def _env_flag(variable: str) -> bool:
    return (_env(variable) or "").lower() in ("true", "1", "yes", "on")
