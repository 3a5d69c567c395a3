"""Count the hosts and devices that a launcher's option lists, as in `--gpus 0-3` or `--include a:0,1@b:0,1`.

The public functions are converters for `Settings.read`. They raise ValueError with a description of what they accept.
"""

import re

from xbackend.dialects.values import Setting, as_text, as_words

#: Matches a range of device ids, such as `0-7`.
_DEVICE_RANGE = re.compile(r"(?P<first>\d+)-(?P<last>\d+)")


def count_addresses(setting: Setting) -> int:
    """Count the addresses in Paddle's `--ips a,b`. Raises ValueError if there are none."""
    addresses = as_words(setting)
    if not addresses:
        raise ValueError("a list of addresses")
    return len(addresses)


def count_listed_devices(setting: Setting) -> int:
    """Count the devices in an option such as `--gpus 0,1,2`. Raises ValueError if there are none, as in `all`."""
    return _count_devices(as_text(setting))


def _count_devices(device_list: str) -> int:
    """Count a list of device ids, ranges and UUIDs: `0-2,5` has four, and `GPU-3f2a-77b0` has one.

    Raises ValueError if the list has no device, or has a range that runs backwards.
    """
    count = 0
    for entry in re.findall(r"[\w-]+", device_list):
        id_range = _DEVICE_RANGE.fullmatch(entry)
        if id_range:
            first = int(id_range["first"])
            last = int(id_range["last"])
            if last < first:
                raise ValueError("a rising range of device ids")
            count += last - first + 1
        elif re.search(r"\d", entry):
            count += 1
    if count == 0:
        raise ValueError("a list of device ids")
    return count


def count_included_hosts(setting: Setting) -> int:
    """Count the hosts in deepspeed's `--include host:0,1@other:0,1`."""
    return as_text(setting).count("@") + 1


def count_included_devices(setting: Setting) -> int:
    """Count the devices per host in deepspeed's `--include host:0,1@other:0,1`.

    Raises ValueError if a host lists no devices, or if the hosts have different numbers of them.
    """
    counts = set()
    for host in as_text(setting).split("@"):
        devices = host.partition(":")[2]
        counts.add(_count_devices(devices))
    if len(counts) > 1:
        raise ValueError("hosts with equally many devices")
    return counts.pop()
