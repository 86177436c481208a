"""The memory that this process may use."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from skyvigil.io.errors import UserError

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def read_cgroup_limits_bytes(membership: Path, root: Path) -> Iterator[int]:
    """The memory limits of this process's control group and its ancestors, in v1 and v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            pattern = "{}/memory.max"
        elif "memory" in controllers.split(","):
            pattern = "memory/{}/memory.limit_in_bytes"
        else:
            continue
        # A container mounts its own group as the root, whatever path the membership file gives.
        group_path = PurePosixPath(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            path = root / pattern.format(ancestor)
            if path.is_file() and (text := path.read_text().strip()).isdigit():
                yield int(text)


@functools.cache
def _get_physical_limit_bytes() -> int:
    limits_bytes = read_cgroup_limits_bytes(_CGROUP_MEMBERSHIP, _CGROUP_ROOT)
    return int(min([psutil.virtual_memory().total, *limits_bytes]))


def get_memory_limit_bytes() -> int:
    """The lowest of physical memory, a container's or cluster job's limit, and `ulimit`."""
    limits_bytes = [_get_physical_limit_bytes()]
    if sys.platform != "win32":
        import resource

        usage = psutil.Process().memory_info()
        # Libraries and thread stacks take address space without being resident.
        reserved_bytes = {resource.RLIMIT_AS: usage.vms - usage.rss, resource.RLIMIT_DATA: 0}
        for limit_type, reserved in reserved_bytes.items():
            if (soft_limit := resource.getrlimit(limit_type)[0]) != resource.RLIM_INFINITY:
                limits_bytes.append(soft_limit - reserved)
    return min(limits_bytes)


def require_memory(needed_bytes: float, job_description: str, hint: str) -> None:
    """Refuse, before starting, a job that exceeds the memory limit of this process."""
    limit_bytes = get_memory_limit_bytes()
    if needed_bytes > limit_bytes:
        raise UserError(
            f"{job_description} would need {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and this process may use {limit_bytes / 1e9:.1f} GB. {hint}"
        )
