"""A pretend amdkfd driver, on which AMD's real ROCr and HIP runtimes start on a machine without a GPU.

They list the devices of a made-up topology, and obey the masks. Nothing computes, so this says nothing about kernels,
RCCL, torch or the real driver. ``make setup-hip`` installs the runtimes.
"""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import ROOT, require

HERE = Path(__file__).parent
LIBRARIES = ROOT / ".venv-rocm/lib"
UNSUPPORTED = 130909  # a gfx_target_version that no runtime knows
CPU = {"cpu_cores_count": 4, "simd_count": 0, "mem_banks_count": 1, "max_engine_clk_ccompute": 2000}
MI210 = {
    "cpu_cores_count": 0,
    "simd_count": 416,
    "mem_banks_count": 1,
    "caches_count": 2,
    "io_links_count": 1,
    "simd_id_base": 2**31,
    "max_waves_per_simd": 8,
    "lds_size_in_kb": 64,
    "num_gws": 64,
    "wave_front_size": 64,
    "array_count": 8,
    "simd_arrays_per_engine": 1,
    "cu_per_simd_array": 14,
    "simd_per_cu": 4,
    "max_slots_scratch_cu": 32,
    "gfx_target_version": 90010,
    "vendor_id": 0x1002,
    "device_id": 0x740F,
    "domain": 0,
    "num_sdma_engines": 2,
    "num_sdma_queues_per_engine": 8,
    "num_cp_queues": 24,
    "max_engine_clk_fcompute": 1700,
    "fw_version": 92,
    "capability": 0x2C77A280,
    "num_xcc": 1,
}


def build(folder):
    """Compile the driver into a library for LD_PRELOAD."""
    require((LIBRARIES / "libamdhip64.so").exists(), "AMD's HIP runtime, which `make setup-hip` installs")
    library = folder / "fake_kfd.so"
    options = ["-O1", "-shared", "-fPIC", "-idirafter", HERE / "include"]
    subprocess.run(["cc", *options, "-o", library, *HERE.glob("*.c"), "-ldl", "-lpthread"], check=True)
    return library


def write(path, content):
    if isinstance(content, dict):
        content = "\n".join(f"{name} {value}" for name, value in content.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{content}\n")


class Machine:
    """One CPU node and an MI210 for each UUID, in a folder that both the runtime and the plugin read.

    With ``partitions``, so many GPUs in a row share a PCI bus, and differ in their function.
    """

    def __init__(self, library, root, uuids, partitions=1):
        self.root = root
        self.env = {"LD_PRELOAD": str(library), "FAKEKFD_ROOT": str(root), "FAKEKFD_LIBRARIES": str(LIBRARIES)}
        self.addresses = []
        self._topology = root / "sys/class/kfd/kfd/topology"
        write(self._topology / "generation_id", 1)
        write(self._topology / "system_properties", {"platform_oem": 0, "platform_id": 0, "platform_rev": 0})
        write(root / "dev/kfd", "")
        write(root / "sys/module/amdgpu/initstate", "live")
        self._add_node(0, {**CPU, "io_links_count": len(uuids)}, gpu_id=0)
        for index, uuid in enumerate(uuids):
            card, function = divmod(index, partitions)
            self._add_gpu(index, uuid, bus=0x10 + card, function=function)

    def _node(self, gpu):
        return self._topology / f"nodes/{gpu + 1}"

    def _render_node(self, gpu):
        return self.root / f"dev/dri/renderD{128 + gpu}"

    def _add_node(self, number, properties, gpu_id):
        node = self._topology / f"nodes/{number}"
        write(node / "properties", properties)
        write(node / "gpu_id", gpu_id)
        bank = {"heap_type": 1 if gpu_id else 0, "size_in_bytes": 64 * 2**30, "width": 64, "mem_clk_max": 1600}
        write(node / "mem_banks/0/properties", bank)

    def _add_gpu(self, index, uuid, bus, function):
        number = index + 1
        unique_id = 0 if uuid == "GPU-XX" else int(uuid.removeprefix("GPU-"), 16)
        own = {"location_id": bus << 8 | function, "drm_render_minor": 128 + index, "unique_id": unique_id}
        self._add_node(number, {**MI210, **own}, gpu_id=1000 + number)
        for level, size in ((1, 16), (2, 8192)):
            cache = {"processor_id_low": 2**31, "level": level, "size": size, "cache_line_size": 64, "type": 9}
            write(self._node(index) / f"caches/{level - 1}/properties", cache)
        link = {"type": 2, "weight": 20, "flags": 1}
        write(self._node(index) / "io_links/0/properties", {**link, "node_from": number, "node_to": 0})
        write(self._topology / f"nodes/0/io_links/{index}/properties", {**link, "node_from": 0, "node_to": number})
        write(self._render_node(index), "")
        self.addresses.append(f"0000:{bus:02x}:00.{function}")

    def make_unsupported(self, gpu):
        properties = self._node(gpu) / "properties"
        properties.write_text(properties.read_text().replace(str(MI210["gfx_target_version"]), str(UNSUPPORTED)))

    def remove_render_node(self, gpu):
        """As a container that was given only some of /dev/dri."""
        self._render_node(gpu).unlink()

    def hide_by_cgroup(self, gpu):
        """As Docker or Slurm, whose device cgroup also hides the GPU's files in sysfs."""
        for path in (self._render_node(gpu), self._node(gpu) / "gpu_id", self._node(gpu) / "properties"):
            write(path.with_name(f"{path.name}.errno"), errno.EPERM)

    def python(self, *arguments, env=None, stdin=""):
        """Run Python on this machine, with no mask but those in ``env``, and return its output read as JSON."""
        outer = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        outer.pop("ORTROCM_SYSROOT", None)
        paths = os.pathsep.join([str(HERE), str(ROOT)])
        env = {**outer, **self.env, "PYTHONPATH": paths, **(env or {})}
        done = subprocess.run([sys.executable, *arguments], env=env, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def ask_hip(self, environments):
        """The addresses that HIP sees in each environment."""
        return self.python(HERE / "ask_hip.py", stdin=json.dumps(environments))

    def host(self, project):
        """Run the project on this machine. The plugin then finds the GPUs through the driver too."""
        for name, value in {**self.env, "ORTROCM_SYSROOT": ""}.items():
            project.setenv(name, value)
        project.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)


def uuids(count):
    return [f"GPU-{0xA0 + index:x}{index:014x}" for index in range(count)]
