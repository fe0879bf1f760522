"""Settings that keep tests away from the user's own clouds, Prefect and Dask."""

import atexit
import os
import shutil
import sys
import tempfile


def isolate():
    """Call this before Prefect is imported."""
    home = tempfile.mkdtemp(prefix="shardmill-tests-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "PREFECT_", "DASK_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",  # until the s3 fixture has a server
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_GCE_CHECK="true",
        STORAGE_EMULATOR_HOST="http://127.0.0.1:1",
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        TF_CPP_MIN_LOG_LEVEL="3",
    )
