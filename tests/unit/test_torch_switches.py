"""A caller's switches change no result, and are as they were afterwards."""

import sys

from processes import succeed

PROGRAM = """
import contextlib, io, pathlib, sys, torch
from fedrbn_ray import api

B = torch.backends
def state():
    kernels = B.cuda.matmul, B.cudnn.conv, B.cudnn.rnn, B.mkldnn.matmul, B.mkldnn.conv
    flags = B.mkldnn.enabled, B.cudnn.benchmark, torch.is_autocast_enabled("cpu")
    older = "?"
    with contextlib.suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    rest = torch.get_default_device(), torch.get_default_dtype()
    flags += (torch.get_deterministic_debug_mode(),)
    return flags, older, rest, *(each.fp32_precision for each in kernels)

weights, inside = set(), set()
for k, switch in enumerate(sys.argv[2:]):
    exec(switch)
    before, out = state(), pathlib.Path(str(k))
    run = api.train(sys.argv[1], out=out, backend="local", rounds=1, users_per_domain=2,
                    attack_steps=1, on_round=lambda _: inside.add(state()))
    assert state() == before, switch
    weights.add((out / "model.safetensors").read_bytes())
    assert len(weights) == len(inside) == 1, (switch, inside)
api.export(run, 0, out="user.pt2")
"""
SWITCHES = [
    "pass",
    "B.cuda.matmul.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "B.mkldnn.enabled = False; B.cudnn.benchmark = True",
    "B.fp32_precision = 'tf32'; B.mkldnn.conv.fp32_precision = 'bf16'",
    "B.cudnn.conv.fp32_precision = 'ieee'; B.cuda.matmul.fp32_precision = 'ieee'",
    "torch.set_autocast_enabled('cpu', True); torch.set_flush_denormal(True)",
    "torch.set_deterministic_debug_mode(2); torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
]


def test_each_switch_in_turn_in_a_process_of_its_own(digits, tmp_path):
    succeed([sys.executable, "-c", PROGRAM, digits, *SWITCHES], tmp_path)
