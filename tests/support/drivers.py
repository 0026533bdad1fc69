"""A libcuda.so.1 for GPUs that this machine lacks. It only answers questions."""

import json
import shutil
import subprocess

import pytest

SOURCE = r"""
#include <stdlib.h>
#include <string.h>
static struct { const char *name; int major, minor; size_t memory; } all[] = {CARDS};
static int shown[8], count = -1;
int cuDriverGetVersion(int *v) { *v = 13020; return 0; }
int cuInit(unsigned flags) {  /* as the real one, it reads the variable once */
    if (count >= 0) return 0;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0; !list && count < sizeof all / sizeof *all; count++) shown[count] = count;
    for (; list && *list; list++) if (*list != ',') shown[count++] = *list - '0';
    return 0;
}
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *d, int index) { *d = shown[index]; return 0; }
int cuDeviceGetName(char *name, int size, int d) { strcpy(name, all[d].name); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int d) { *bytes = all[d].memory; return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) {
    *v = a == 75 ? all[d].major : all[d].minor;
    return 0;
}
"""


def fake_driver(folder, *gpus):
    """The environment of a process that sees these GPUs."""
    if not shutil.which("gcc"):
        pytest.skip("no C compiler")
    rows = [
        f"{{{json.dumps(g.name)}, {g.capability[0]}, {g.capability[1]}, {g.memory}}}" for g in gpus
    ]
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=SOURCE.replace("CARDS", ", ".join(rows)).encode(), check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
