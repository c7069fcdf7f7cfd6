"""A program that prints what the AWS CLI would use: a profile's settings and, if asked, its keys.

`botocore.rs` runs it, and reads its one line. The arguments are the caller's `sys.path`, "keys" or
"settings", and a profile's name or nothing. It imports nothing of shardeck's, so it starts quickly.
"""

import json
import os
import signal
import sys
import threading
import time
from typing import Any

_SECONDS, _METADATA_ATTEMPTS = 30, 3
_BUSY = ("Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequestsException")
# botocore's errors whose words hold no secret. It takes an edit to mend the first kind.
_OF_SETTINGS = (
    *("ProfileNotFound", "InvalidConfigError", "InfiniteLoopConfigError"),
    *("PartialCredentialsError", "MissingDependencyException", "ModuleNotFoundError"),
    *("NoRegionError", "InvalidRegionError"),
)
_OF_SIGNING_IN = (
    *("SSOTokenLoadError", "UnauthorizedSSOTokenError", "TokenRetrievalError"),
    *("LoginRefreshRequired", "LoginTokenLoadError"),
)
_NO_KEYS = (
    "No keys were found for S3, in the environment or in the profile {}: set AWS_PROFILE, or "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or skip_signature for a public bucket"
)


def _report(wants_keys: bool, profile: str | None) -> dict[str, Any]:
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.session import Session

    session = Session(profile=profile)
    config, setting = session.get_scoped_config(), session.get_config_variable
    endpoint = ConfiguredEndpointProvider(session.full_config, config, "s3").provide()
    found = {
        "name": session.profile or "default",
        "region": setting("region") or None,
        "endpoint": None if setting("ignore_configured_endpoint_urls") else endpoint,
        "ca_bundle": setting("ca_bundle") or None,
        "is_virtual_hosted": (setting("s3") or {}).get("addressing_style") == "virtual",
    }
    if not wants_keys:
        return {"profile": found}
    # The default is one attempt, and all of a machine's ranks ask at once.
    attempts = max(setting("metadata_service_num_attempts"), _METADATA_ATTEMPTS)
    session.set_config_variable("metadata_service_num_attempts", attempts)
    if (credentials := session.get_credentials()) is None:
        is_final = os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        return {"error": (_NO_KEYS.format(found["name"]), "lasting" if is_final else "doubtful")}
    keys = credentials.get_frozen_credentials()[:3]
    expiry = getattr(credentials, "_expiry_time", None)  # The AWS CLI exports it so, too.
    return {"profile": found, "keys": keys, "expiry": expiry and expiry.timestamp()}


def _explained(error: Exception) -> tuple[str, str]:
    """The cause and whether it may pass. A program's or a service's own words may hold a secret."""
    kind = type(error).__name__
    if kind in _OF_SETTINGS + _OF_SIGNING_IN:
        return str(error), "lasting" if kind in _OF_SETTINGS else "doubtful"
    if kind == "ConfigParseError":
        cause = error.__context__
        line = getattr(cause, "lineno", None) or getattr(cause, "errors", [["?"]])[0][0]
        hint = "it must be UTF-8 with no byte-order mark, and give each name once, as name = value"
        return f"{error}, line {line}: {hint}", "lasting"
    if isinstance(error, FileNotFoundError | PermissionError):
        return f"a credential_process or a token's file cannot be opened: {error}", "doubtful"
    if isinstance(error, json.JSONDecodeError):
        return "a credential_process or a service gave more or other than JSON", "doubtful"
    if "offset-naive" in str(error):
        return "their Expiration has no time zone", "lasting"
    if isinstance(error, EOFError):
        return (
            "the profile asks for an MFA code, which a run cannot type at each renewal",
            "lasting",
        )
    if isinstance(response := getattr(error, "response", None), dict):
        code = str(response.get("Error", {}).get("Code"))[:60]
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        outlook = "passing" if code in _BUSY or status == 429 or status >= 500 else "doubtful"
        return f"the token service answered HTTP {status} {code}", outlook
    provider = getattr(error, "kwargs", {}).get("provider")
    if provider == "custom-process":
        return "the profile's credential_process failed: run it yourself to see why", "doubtful"
    if "still expired" in str(error):
        return "the newest ones have expired", "doubtful"
    return f"{kind}{f' from {provider}' if provider else ''}", "doubtful"


def _failure(cause: str, outlook: str) -> dict[str, Any]:
    return {"error": (f"AWS's credentials cannot be had: {cause}", outlook)}


def _say(report: dict[str, Any]) -> None:
    print("\nshardeck", json.dumps(report), flush=True)


def _give_up(parent: int) -> None:
    """In time, or once nobody waits for the answer."""
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline and os.getppid() == parent:
        time.sleep(0.2)
    try:
        _say(_failure(f"there was no answer in {_SECONDS} s", "doubtful"))
    finally:
        # With the whole group, in case it is a credential_process that hangs.
        os._exit(1) if sys.platform == "win32" else os.killpg(os.getpid(), signal.SIGKILL)


def _main() -> None:
    paths, wanted, profile = sys.argv[1:]
    sys.path[:] = paths.split(os.pathsep)
    if sys.platform != "win32":
        os.setsid()  # With no terminal, a prompt fails now and not in a day's time.
    if os.getenv("AWS_PROFILE") == "":
        del os.environ["AWS_PROFILE"]
    threading.Thread(target=_give_up, args=[os.getppid()], daemon=True).start()
    try:
        _say(_report(wanted == "keys", profile or None))
    except Exception as error:
        _say(_failure(*_explained(error)))


if __name__ == "__main__":
    _main()
