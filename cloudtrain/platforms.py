"""Each platform's container as data, for images, rehearsals and backends alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


def env_scripts(device_type: str) -> list[str]:
    """What a container must source before it can use its devices."""
    parts = ("ascend-toolkit", "tfplugin") if device_type == "npu" else ()
    return [f"/usr/local/Ascend/{part}/set_env.sh" for part in parts]


@dataclass(frozen=True)
class Platform:
    """An empty field means that the platform has no rule about it."""

    name: str
    title: str
    user: str | None = ""  # uid:gid; empty is the image's own, None whoever submits the job
    python: str = ""  # what the platform starts, whatever the image prefers
    scratch: str = "/cache/cloudtrain"
    code_path: str = ""
    data_path: str = ""
    output_path: str = ""
    input_channel: str = ""  # a folder, given the channel's `name`
    output_channel: str = ""
    folders: tuple[str, ...] = ()  # writable ones that the platform adds, besides /cache
    # Each may hold {nodes}, {devices} (on a node) and {hosts}.
    variables: Mapping[str, str] = field(default_factory=dict)
    rank_variable: str = "CLOUDTRAIN_NODE_RANK"
    hosts_variable: str = ""
    internet: bool = True
    keyless: bool = False  # the platform moves the data, and the job gets no keys
    device_types: tuple[str, ...] = ("cpu", "gpu", "npu", "mlu")


_MA_ROOT = "/home/ma-user/modelarts"

DOCKER = Platform("docker", "Docker", user=None)

MODELARTS = Platform(
    "modelarts",
    "ModelArts",
    user="1000:100",
    code_path=f"{_MA_ROOT}/user-job-dir/code",
    input_channel=_MA_ROOT + "/inputs/{name}_0",
    output_channel=_MA_ROOT + "/outputs/{name}_0",
    folders=(_MA_ROOT, f"{_MA_ROOT}/user-job-dir", f"{_MA_ROOT}/log"),
    variables={
        "MA_MOUNT_PATH": _MA_ROOT,
        "MA_JOB_DIR": f"{_MA_ROOT}/user-job-dir",
        "MA_LOG_DIR": f"{_MA_ROOT}/log",
        "MA_TASK_NAME": "worker",
        "MA_CURRENT_IP": "127.0.0.1",
        "MA_NUM_HOSTS": "{nodes}",
        "MA_NUM_GPUS": "{devices}",
        "VC_WORKER_NUM": "{nodes}",
        "VC_WORKER_HOSTS": "{hosts}",
    },
    rank_variable="VC_TASK_INDEX",
    hosts_variable="VC_WORKER_HOSTS",
    internet=False,
    keyless=True,
    device_types=("cpu", "gpu", "npu"),
)

UAI = Platform(
    "uai",
    "UAI Train",
    python="/usr/bin/python",
    code_path="/data",
    data_path="/data/data",
    output_path="/data/output",
    internet=False,
    keyless=True,
    device_types=("cpu", "gpu"),
)

KUBERNETES = Platform("kubernetes", "Kubernetes", rank_variable="JOB_COMPLETION_INDEX")

PLATFORMS = {platform.name: platform for platform in (DOCKER, MODELARTS, UAI, KUBERNETES)}
