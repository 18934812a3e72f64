"""Connecting to each cloud, with the credentials that its own tools would use."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from midrun._errors import CheckpointError
from midrun._storage.bucket import Bucket


def bucket_at(url: str, patience: float) -> Bucket:
    """A failing request is tried again for up to `patience` seconds."""
    scheme, _, rest = url.partition("://")
    name, _, prefix = rest.rstrip("/").partition("/")
    if not name or (prefix and {"", ".", ".."} & set(prefix.split("/"))):
        raise ValueError(f"{url} is not of the form {scheme}://bucket/folder, with no empty, '.' or '..' parts.")
    options: dict[str, Any] = {
        # The timeout covers a whole body, and many share the line.
        "client_options": {"timeout": timedelta(seconds=min(max(patience, 30), 120))},
        "retry_config": {"retry_timeout": timedelta(seconds=min(patience, 180))},
    }
    makers: dict[str, Callable[..., Any]] = {"s3": _s3, "gs": GCSStore, "az": AzureStore}
    try:
        store = makers[scheme](name, **options)
    except CheckpointError:
        raise
    except Exception as error:
        reason = str(error).partition("Debug source:")[0].strip()
        raise CheckpointError(f"Could not connect to {url}: {reason}. Check the cloud's settings.") from error
    return Bucket(store, f"{scheme}://{name}", prefix)


def _s3(name: str, **options: Any) -> S3Store:
    # obstore knows neither profiles nor single sign-on.
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    endpoint = _first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT") or profile.get("endpoint_url")
    config = {"endpoint": endpoint, "region": _first("AWS_REGION") or session.get_config_variable("region")}
    if endpoint and endpoint.startswith("http://"):
        options["client_options"]["allow_http"] = True
    if (_first("AWS_SKIP_SIGNATURE") or "").lower() not in ("true", "1"):
        if session.get_credentials() is None:
            raise CheckpointError(
                f"Found no AWS credentials for s3://{name}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE; or, for a public bucket, AWS_SKIP_SIGNATURE=true."
            )
        # botocore renews temporary keys ten minutes before they run out.
        options["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
    options |= {key: value for key, value in config.items() if value}
    return S3Store(name, **options)


def _first(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
