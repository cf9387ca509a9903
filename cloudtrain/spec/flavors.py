"""Flavors: the kind of machine that a job asks for, and how many devices each node has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from cloudtrain.errors import did_you_mean

MAX_COUNT = 1024
# Ends the message about a missing device, except in a rehearsal.
REHEARSAL_HINT = " `cloudtrain dry-run` rehearses the job without the device."


class Kind(NamedTuple):
    family: str
    device_type: str
    architecture: str
    description: str


KINDS = {
    "CPU": Kind("CPU", "cpu", "amd64", "No accelerator; CPU:N is N processes"),
    "GPU": Kind("GPU", "gpu", "amd64", "NVIDIA GPU"),
    "Ascend910": Kind("Ascend", "npu", "arm64", "Huawei Ascend 910 (Snt9)"),
    "Ascend910B": Kind("Ascend", "npu", "arm64", "Huawei Ascend 910B (Snt9B)"),
    "MLU": Kind("MLU", "mlu", "amd64", "Cambricon MLU"),
}
# What a stage may need -> the device type that it means.
NEEDS = {name: kind.device_type for key, kind in KINDS.items() for name in (kind.family, key)}

_OTHER_NAMES = {
    "GPU": "cuda|nvidia|[vap]100|[ah]800|h100|t4|p40",
    "Ascend910B": "snt9b|910b",
    "Ascend910": "npu|snt9|910",
    "MLU": "cambricon",
}
_COUNTED = (
    r"(?P<name>.+?)[ :：.*×x-]+(?P<count>[1-9][0-9]?)",
    r"(?P<count>[1-9][0-9]?)[ *×x-]+(?P<name>.+)",
    r"(?P<name>[A-Za-z]{3})(?P<count>[1-9][0-9]?)",
)
_UAI_NODE_TYPE = re.compile(r"([1-9][0-9]?)-[a-z]*[0-9]+[a-z0-9]*", re.IGNORECASE)  # 4-P40
_UAI_NODE_ID = re.compile(r"[0-9]{6,12}")
_DOTTED_ID = re.compile(r"([a-z][a-z0-9]*)(\.[a-z0-9_-]+)+", re.IGNORECASE)


@dataclass(frozen=True)
class Flavor:
    """For a platform's own id, all but `platform_id` is read from its spelling.

    The platform knows better, and its backend may correct these.
    """

    kind: str | None
    count: int  # devices on each node; processes for a CPU
    device_type: str  # cpu, gpu, npu or mlu
    architecture: str  # of the clouds' machines with these devices: amd64 or arm64
    platform_id: str | None = None

    @property
    def devices(self) -> int:
        """The accelerators on each node."""
        return 0 if self.device_type == "cpu" else self.count

    def provides(self, need: str) -> bool:
        """Whether a stage that `needs` this kind or family can run here."""
        if need == "CPU":
            return True
        if need in KINDS and self.kind:
            return need == self.kind
        return NEEDS[need] == self.device_type

    def __str__(self) -> str:
        if self.platform_id:
            return self.platform_id
        return f"{self.kind}" if self.count == 1 else f"{self.kind}:{self.count}"


def parse_flavor(text: str) -> Flavor:
    """Read `GPU`, `ascend910:8` or a platform's own id. Anything else is a ValueError."""
    text = text.strip()
    name, colon, count = (part.strip() for part in text.partition(":"))
    kind = next((kind for kind in KINDS if _fold(kind) == _fold(name)), None)
    if kind is None:
        flavor = _platform_flavor(name)
        if flavor is None:
            raise ValueError(f"unknown flavor '{text}'.{_suggest(text)} See `cloudtrain flavors`.")
        if colon:
            raise ValueError(f"the id '{name}' fixes the number of devices. Remove ':{count}'.")
        return flavor
    if colon and not (re.fullmatch("[0-9]{1,9}", count) and 0 < int(count) <= MAX_COUNT):
        raise ValueError(f"'{text}' needs a count from 1 to {MAX_COUNT}, as in '{kind}:4'.")
    return Flavor(kind, int(count or 1), KINDS[kind].device_type, KINDS[kind].architecture)


def _fold(name: str) -> str:
    return re.sub("[ _-]", "", name.lower())


def _platform_flavor(text: str) -> Flavor | None:
    if node_type := _UAI_NODE_TYPE.fullmatch(text):
        if _fold(text[node_type.end(1) :]).startswith(("ascend", "mlu")):
            return None
        return Flavor(None, int(node_type[1]), "gpu", "amd64", text)
    if _UAI_NODE_ID.fullmatch(text):
        return Flavor(None, 1, "gpu", "amd64", text)
    dotted = _DOTTED_ID.fullmatch(text)
    if not dotted:
        return None
    # `GPU.4` and `modelart.vm.cpu.8u` are slips, but a private cloud may have its own prefix.
    prefix = dotted[1].lower()
    if prefix != "modelarts" and did_you_mean(prefix, [*KINDS, "modelarts"]):
        return None
    return _dotted_flavor(text)


def _dotted_flavor(text: str) -> Flavor:
    lower = text.lower()
    size = re.search(r"\.([1-9][0-9]?)(xlarge|d910|snt9)", lower)
    count = int(size[1]) if size else 1
    if re.search(r"\.(kat[0-9]|npu|ascend)|d910|snt9", lower):
        return Flavor(None, count, "npu", "arm64", text)
    architecture = "arm64" if ".arm." in lower else "amd64"
    if re.search(r"\.(gpu|p[0-9])|v100|[tv]nt[0-9]", lower):
        return Flavor(None, count, "gpu", architecture, text)
    return Flavor(None, 1, "cpu", architecture, text)


def _suggest(text: str) -> str:
    prefix, dot, rest = text.partition(".")
    if dot and did_you_mean(prefix, ["modelarts"]):
        return f" Did you mean 'modelarts.{rest}'?"
    name, count = text, ""
    for spelling in _COUNTED:
        if counted := re.fullmatch(spelling, text):
            name, count = counted["name"], f":{counted['count']}"
            break
    for kind, others in _OTHER_NAMES.items():
        if re.fullmatch(others, name.lower()):
            return f" Did you mean '{kind}{count}'?"
    return did_you_mean(name, KINDS).replace("'?", f"{count}'?")
