"""Three S3 servers, each with its own quirks."""

import contextlib
import os
import secrets
import subprocess
import sys
import urllib.request
from dataclasses import dataclass, field

from tests.services import tools
from tests.services.process import free_port, is_listening, serving


@dataclass(frozen=True)
class S3Server:
    name: str
    endpoint: str
    # In the one shape that Garage accepts.
    access_key: str = field(default_factory=lambda: "GK" + secrets.token_hex(12))
    secret_key: str = field(default_factory=lambda: secrets.token_hex(32))
    region: str = "us-east-1"

    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            region_name=self.region,
            config=Config(s3={"addressing_style": "path"}),
        )

    def make_bucket(self):
        name = f"test-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return name

    def env(self):
        """The variables with which both s3:// and obs:// reach this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": self.region,
            "CLOUDTRAIN_OBS_ENDPOINT": self.endpoint,
            "OBS_ACCESS_KEY_ID": self.access_key,
            "OBS_SECRET_ACCESS_KEY": self.secret_key,
        }


@contextlib.contextmanager
def moto(folder):
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with serving(command, folder / "log", lambda: is_listening(port)):
        yield S3Server("moto", f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def minio(folder, host="127.0.0.1", prefix=(), again=None):
    """`prefix` is a command that enters the network namespace in which `host` is.

    `again` is a server that ran in this folder before, whose address and keys are kept.
    """
    program = tools.installed("s3") / "bin/minio"
    server = again or S3Server("minio", f"http://{host}:{free_port()}")
    address = server.endpoint.removeprefix("http://")
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": server.access_key,
        "MINIO_ROOT_PASSWORD": server.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [*prefix, program, "server", "--quiet", "--address", address, folder / "data"]
    health = f"{server.endpoint}/minio/health/cluster"
    with serving(command, folder / "log", lambda: _answers(health), env):
        yield server


@contextlib.contextmanager
def garage(folder):
    port = free_port()
    server = S3Server("garage", f"http://127.0.0.1:{port}")
    config = folder / "garage.toml"
    config.write_text(f"""
        metadata_dir = "{folder}/meta"
        data_dir = "{folder}/data"
        db_engine = "lmdb"
        replication_factor = 1
        rpc_secret = "{secrets.token_hex(32)}"
        rpc_bind_addr = "127.0.0.1:{free_port()}"
        [s3_api]
        s3_region = "{server.region}"
        api_bind_addr = "127.0.0.1:{port}"
    """)
    command = [tools.installed("s3") / "bin/garage", "-c", config]

    def admin(*arguments):
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with serving([*command, "server"], folder / "log", lambda: is_listening(port)):
        node = admin("node", "id", "-q").split("@")[0].strip()
        admin("layout", "assign", "-z", "test", "-c", "100G", node)
        admin("layout", "apply", "--version", "1")
        admin("key", "import", "--yes", server.access_key, server.secret_key)
        admin("key", "allow", "--create-bucket", server.access_key)
        yield server


def _answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
