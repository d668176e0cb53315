import json
import re

from cli_support import anygpu

SCRIPT = """\
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import jax, numpy as np

@jax.jit
def step(a):
    product = a @ a
    return jax.pure_callback(np.sort, jax.ShapeDtypeStruct((64,), np.int64), product[0].astype(int)), product

for _ in range(3):
    print(step(np.ones((64, 64), np.float32))[0].dtype, sys.argv[1:])
sys.exit(5)
"""


def test_profile_names_each_kernels_line_and_writes_a_trace(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    lines = anygpu("profile", "model.py", "--top", "x", status=5, cwd=tmp_path).stdout.splitlines()
    assert lines[:3] == ["int64 ['--top', 'x']"] * 3
    (matmul,) = (line.split() for line in lines if " matmul_" in line)
    assert (matmul[3], matmul[8], matmul[10], matmul[11].rstrip(",")) == ("3", "jit_step", "model.py:7", "dot_general")
    totals = {line.split()[0]: line for line in lines[-6:]}
    assert re.search("for [12] programs", totals["Compiling"])  # jax 0.12.2 lowers a function with a callback twice
    assert "in 3 steps" in totals["Host"]
    assert "to the device (49.5 KiB)" in totals["Copies"]

    events = json.loads((tmp_path / "anygpu-trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in spans)
    assert [event["args"]["flops"] for event in spans if event["name"].startswith("matmul")] == [2 * 64**3] * 3
    assert [event["name"] for event in spans].count("host callback") == 3
    assert spans[0]["name"] == "jit_step"
