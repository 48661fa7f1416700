"""Asks AMD's real runtime what it sees. It shares no code with the plugin, so that it can judge it.

Ranks import this. As a script it reads a JSON list of environments, and prints what HIP sees in each.
"""

import ctypes
import json
import os
import sys


def load(library="libamdhip64.so"):
    return ctypes.CDLL(os.path.join(os.environ["FAKEKFD_LIBRARIES"], library))


def start_hsa():
    assert load("libhsa-runtime64.so").hsa_init() == 0


def addresses():
    """Start HIP, and return the PCI address of each of its devices."""
    hip = load()
    count = ctypes.c_int()
    hip.hipGetDeviceCount(ctypes.byref(count))
    found = []
    for device in range(count.value):
        address = ctypes.create_string_buffer(32)
        hip.hipDeviceGetPCIBusId(address, len(address), device)
        found.append(address.value.decode())
    return found


def addresses_in_a_fork(env):
    """A process starts HIP only once, and a fork is quicker than a new one. A runtime that aborts sees nothing."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.environ.update(env)
            os.write(writer, " ".join(addresses()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        found = answer.read().split()
    os.waitpid(pid, 0)
    return found


if __name__ == "__main__":
    load()
    json.dump([addresses_in_a_fork(env) for env in json.load(sys.stdin)], sys.stdout)
