"""Reports the registers, occupancy, spills and load widths of the compiled CUDA kernels. It needs no GPU.

It needs a build with CUDA, and cuobjdump and nvdisasm on PATH (pip has nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm).
The exit status is 1 if a kernel spills, or if one that is meant for aligned rows has no 128-bit load.
"""

import argparse
import importlib.util
import math
import re
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

WARPS_PER_BLOCK = 8  # kWarpsPerBlock in csrc/cuda/simt.cuh
WARP_SIZE = 32
REGISTERS_PER_MULTIPROCESSOR = 65536
REGISTER_ALLOCATION_UNIT = 256  # a warp's registers are allocated in multiples of this
MAX_WARPS_PER_MULTIPROCESSOR = {"sm_75": 32, "sm_80": 64, "sm_90": 64, "sm_100": 64, "sm_120": 48}


class Kernel(NamedTuple):
    name: str
    is_vectorized: bool  # compiled for rows whose width allows 128-bit loads
    registers: int
    has_spills: bool
    has_wide_loads: bool


def compute_occupancy(registers: int, arch: str) -> float:
    """Returns the fraction of a multiprocessor's warps that can be resident, at `registers` per thread."""
    registers_per_warp = math.ceil(WARP_SIZE * registers / REGISTER_ALLOCATION_UNIT) * REGISTER_ALLOCATION_UNIT
    block_count = REGISTERS_PER_MULTIPROCESSOR // registers_per_warp // WARPS_PER_BLOCK
    return min(block_count * WARPS_PER_BLOCK / MAX_WARPS_PER_MULTIPROCESSOR[arch], 1)


def parse_kernels(resources: str, disassembly: str) -> list[Kernel]:
    """Parses the output of `cuobjdump -res-usage` and `-sass`. Symbols are mangled: `Tile<4>` is `4TileILi4E`."""
    code_by_symbol = dict(section.split(maxsplit=1) for section in disassembly.split("Function : ")[1:])
    kernels = []
    for symbol, registers, stack_bytes in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", resources):
        name_match = re.search(r"\d([a-z_]+)_kernel", symbol)
        if name_match is None:
            continue
        kernel = Kernel(
            name=name_match[1],
            is_vectorized=bool(re.search("TileILi[48]E", symbol)),
            registers=int(registers),
            has_spills=int(stack_bytes) > 0,
            has_wide_loads=bool(re.search(r"\bLDG\.E\S*\.128", code_by_symbol[symbol])),
        )
        kernels.append(kernel)
    return kernels


def format_row(name: str, variants: list[Kernel], arch: str) -> str:
    """Returns the table row that summarises all template instantiations of one kernel."""
    min_registers = min(kernel.registers for kernel in variants)
    max_registers = max(kernel.registers for kernel in variants)
    registers = f"{min_registers} to {max_registers}"
    occupancy = f"{compute_occupancy(max_registers, arch):.0%} to {compute_occupancy(min_registers, arch):.0%}"
    spill_count = sum(kernel.has_spills for kernel in variants)
    has_wide_loads = [kernel.has_wide_loads for kernel in variants if kernel.is_vectorized]
    wide_loads = f"{sum(has_wide_loads)} of {len(has_wide_loads)}" if has_wide_loads else ""
    return f"{name:20}{len(variants):9}{registers:>12}{occupancy:>14}{spill_count:10}{wide_loads:>15}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", nargs="?", help="default: the installed kgfast._C")
    parser.add_argument("--arch", choices=MAX_WARPS_PER_MULTIPROCESSOR, default="sm_90")
    arguments = parser.parse_args()
    command = ["cuobjdump", "-arch", arguments.arch, arguments.module or importlib.util.find_spec("kgfast._C").origin]
    resources = subprocess.check_output([*command, "-res-usage"], text=True)
    disassembly = subprocess.check_output([*command, "-sass"], text=True)
    kernels = parse_kernels(resources, disassembly)
    variants_by_name = defaultdict(list)
    for kernel in kernels:
        variants_by_name[kernel.name].append(kernel)
    print(f"{'Kernel':20}{'Variants':>9}{'Registers':>12}{'Occupancy':>14}{'Spilling':>10}{'128-bit loads':>15}")
    for name, variants in variants_by_name.items():
        print(format_row(name, variants, arguments.arch))
    has_defect = any(kernel.has_spills or (kernel.is_vectorized and not kernel.has_wide_loads) for kernel in kernels)
    sys.exit(not kernels or has_defect)


if __name__ == "__main__":
    main()
