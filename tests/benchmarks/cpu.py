"""The benchmarks on a CPU. Each is a function of the folder of workloads and the number of repeats.

This process imports nothing large, because a child's peak memory starts from its parent's.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from tests.benchmarks.timing import bndiag, python, row, run, side_by_side
from tests.processes import COMMAND

CPU = ("--device", "cpu")

WORKLOAD = """
import pathlib, sys
from tests.benchmarks import workloads
found = getattr(workloads, sys.argv[1])(pathlib.Path(sys.argv[2]), *map(int, sys.argv[3:]))
print("\\n" + "|".join(map(str, found if isinstance(found, tuple) else [found])))
"""
BARE_PASS = """
import sys, torch
from tests.benchmarks.bare_resnet import forward_and_backward, resnet50
forward_and_backward(resnet50(), torch.randn(1, 3, 224, 224, dtype=torch.float64))
"""
VERIFICATION = """
import sys, time
start = time.perf_counter()
import timm, torch, torch.onnx.verification
net, x = timm.create_model("resnet50").eval(), (torch.randn(1, 3, 224, 224),)
net.load_state_dict(torch.load(sys.argv[1]))
start -= time.perf_counter()
program = torch.onnx.export(net, x, verbose=False)
start += time.perf_counter()
torch.onnx.verification.verify_onnx_program(program, x, compare_intermediates=True)
print(time.perf_counter() - start)
"""
PLAIN_MPMATH = """
import time, mpmath, numpy
values, start = numpy.random.default_rng(0).standard_normal(100_000, numpy.float32).tolist(), time.perf_counter()
with mpmath.workprec(200):
    mean, gain, bias = mpmath.mpf(0.1), 1.1 / mpmath.sqrt(mpmath.mpf(0.7) + 1e-5), mpmath.mpf(0.3)
    results = [float((mpmath.mpf(x) - mean) * gain + bias) for x in values]
print((time.perf_counter() - start) / len(values) * 1e6)
"""


def workload(name, folder, *arguments):
    """The paths that this function of `workloads` gives."""
    printed = python(WORKLOAD, name, folder, *arguments).output
    return [Path(each) for each in printed.splitlines()[-1].split("|")]


def polygraphy_commands(folder, reference, model):
    """One saves the reference's inputs and all its tensors, and the other checks the model against them."""
    program = shutil.which("polygraphy", path=Path(sys.executable).parent) or "polygraphy"
    inputs, outputs, every = folder / "in.json", folder / "ref.json", ("--onnxrt", "--onnx-outputs", "*")
    saving = ("--input-shapes", "x:[1,3,224,224]", "--save-inputs", inputs, "--save-outputs", outputs)
    loading = ("--load-inputs", inputs, "--load-outputs", outputs)
    return (program, "run", reference, *every, *saving), (program, "run", model, *every, *loading)


def compare(folder, repeats):
    clean, wrong = workload("resnet50", folder)
    saving, loading = polygraphy_commands(folder, clean, wrong)
    ours, save, check, fail_fast = side_by_side(
        repeats,
        lambda: bndiag("compare", wrong, "--ref", clean, *CPU, status=1),
        lambda: run(*saving),
        lambda: run(*loading, status=1),
        lambda: run(*loading, "--fail-fast", status=1),
    )
    assert "epsilon-mismatch at /layer3/layer3.0/bn2" in ours.output
    peer, hasty = save + check, save + fail_fast
    own, theirs = (f"{each}, {len(each.output.splitlines()):,} lines" for each in (ours, peer))
    result = f"{ours.seconds / peer.seconds:.2f}x time, {ours.megabytes / peer.megabytes:.2f}x memory"
    row(
        "`compare`, one wrong epsilon", own, "Polygraphy", f"{theirs}; {hasty.seconds:.1f} s with `--fail-fast`", result
    )


def healthy(folder, repeats):
    """The run that CI does every day. Polygraphy gets the same two files, and compares all tensors."""
    clean, _ = workload("resnet50", folder)
    copy, (reference,) = shutil.copy(clean, folder / "resnet50-copy.onnx"), workload("resnet50_dump", folder)
    saving, loading = polygraphy_commands(folder, clean, copy)
    save, check, *ours = side_by_side(
        repeats,
        lambda: run(*saving),
        lambda: run(*loading),
        lambda: bndiag("compare", copy, "--ref", clean, *CPU),
        lambda: bndiag("compare", copy, "--ref", reference, *CPU),
        lambda: bndiag("gate", copy, *CPU),
    )
    for work, each in zip(("`compare` with a model", "`compare` with a dump", "`gate`"), ours, strict=True):
        peer = save + check
        row(f"{work}, all well", each, "Polygraphy", peer, f"{each.seconds / peer.seconds:.2f}x time")


def no_cause(folder, repeats):
    for work, name in (
        ("a wrong weight, against the output", "resnet50_wrong_weight"),
        ("the same in 1,000 nodes, against all tensors", "small_nodes"),
    ):
        wrong, dump = workload(name, folder)
        ours, scanned = side_by_side(
            repeats,
            lambda wrong=wrong, dump=dump: bndiag("compare", wrong, "--ref", dump, *CPU, status=1),
            lambda wrong=wrong: bndiag("scan", wrong, *CPU),
        )
        row(f"`compare`, {work}", ours, "`scan`", scanned, f"{ours.seconds / scanned.seconds:.1f}x")


def outputs(folder, repeats):
    pairs = [workload("many_outputs", folder, count) for count in (100, 900)]
    few, many = side_by_side(
        repeats, *(lambda pair=pair: bndiag("compare", pair[0], "--ref", pair[1], *CPU) for pair in pairs)
    )
    row("`compare`, 900 outputs under other names", many, "100 outputs", few, f"{many.seconds / few.seconds:.1f}x")


def module(folder, repeats):
    """The peer takes no file, so it exports the module too. The time for that is left out."""
    path, weights = workload("resnet50_export", folder)
    factory = "timm:create_model('resnet50')"
    ours, peer = side_by_side(
        repeats,
        lambda: bndiag("compare", path, "--ref", weights, "--ref-factory", factory, *CPU),
        lambda: python(VERIFICATION, weights),
    )
    seconds = float(peer.output.splitlines()[-1])
    row(
        "`compare`, an export against its module",
        ours,
        "`torch.onnx.verification`",
        f"{seconds:.1f} s",
        f"{ours.seconds / seconds:.2f}x",
    )


def large_images(folder, repeats):
    (path,), sides = workload("unet", folder), (16, 400, 1024)
    jobs = (lambda side=side: bndiag("scan", path, "--shape", f"1x3x{side}x{side}", *CPU) for side in sides)
    start_up, *costs = side_by_side(repeats, *jobs)
    for side, cost in zip(sides[1:], costs, strict=True):
        activations = float(workload("activation_megabytes", folder, side)[0].name)
        added = cost.megabytes - start_up.megabytes
        ratio = f"{added / activations:.2f}x memory above start-up's {start_up.megabytes:.0f} MB"
        row(f"`scan`, a U-Net at {side}x{side}", cost, "its fp32 activations", f"{activations:,.0f} MB", ratio)
    detector, photo = workload("large_photo", folder)
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, (5 * 2**30,) * 2); {COMMAND}"
    (refusal,) = side_by_side(repeats, lambda: python(limited, "scan", detector, "--input", photo, *CPU, status=2))
    estimate = re.search(r"needs about \S+ GB", refusal.output)[0]
    print(f"| `scan`, the PP-OCR detector on a 4032x3024 photo, within 5 GB | {refusal}; refused: it {estimate} | | |")


def scan(folder, repeats):
    clean, _ = workload("resnet50", folder)
    ours, bare = side_by_side(repeats, lambda: bndiag("scan", clean, *CPU), lambda: python(BARE_PASS))
    ratio = ours.seconds / bare.seconds
    row("`scan`, one image", ours, "torch, float64 forward and backward", bare, f"{ratio:.2f}x")


def static(folder, repeats):
    (clean, _), (large,) = workload("resnet50", folder), workload("two_gigabytes", folder)
    ours, load, big = side_by_side(
        repeats,
        lambda: bndiag("scan", clean, "--static"),
        lambda: python("import onnx, sys; onnx.load(sys.argv[1])", clean),
        lambda: bndiag("scan", large, "--static"),
    )
    ratio = ours.seconds / load.seconds
    row("`scan --static`", ours, "`onnx.load`", load, f"{ratio:.2f}x")
    row("`scan --static`, 2.2 GB", big, "its size", "2,053 MB", f"{big.megabytes / 2053:.2f}x memory")


def images(folder, repeats):
    clean, _ = workload("resnet50", folder)
    files = [workload("photos", folder, count)[0] for count in (2, 20)]
    few, many = side_by_side(
        repeats, *(lambda file=file: bndiag("scan", clean, "--input", file, *CPU) for file in files)
    )
    time, memory = many.seconds / few.seconds, many.megabytes / few.megabytes
    result = f"{time:.1f}x time, {memory:.2f}x memory"
    row("`scan`, 20 images", many, "2 images", few, result)


def layers(folder, repeats):
    nets = [workload("deep_net", folder, depth) for depth in (50, 500)]
    jobs = {
        "scan": lambda clean, _: bndiag("scan", clean, *CPU),
        "compare": lambda clean, wrong: bndiag("compare", wrong, "--ref", clean, *CPU, status=1),
    }
    for name, job in jobs.items():
        small, large = side_by_side(repeats, *(lambda net=net, job=job: job(*net) for net in nets))
        assert name == "scan" or re.findall(r"error +(\S+ at \S+)", large.output) == ["epsilon-mismatch at bn25"]
        ratio = large.seconds / small.seconds
        row(f"`{name}`, 500 layers", large, "50 layers", small, f"{ratio:.1f}x")


def exact(folder, repeats):
    clean, _ = workload("resnet50", folder)
    ours, without, plain = side_by_side(
        repeats,
        lambda: bndiag("scan", clean, *CPU, "--exact", "--report", folder / "exact.json"),
        lambda: bndiag("scan", clean, *CPU),
        lambda: python(PLAIN_MPMATH),
    )
    elements = json.loads((folder / "exact.json").read_text())["models"][0]["run"]["mpmath_checked"]
    cores = len(os.sched_getaffinity(0))
    each, theirs = (ours.seconds - without.seconds) * cores / elements * 1e6, float(plain.output)
    cost = f"{ours.seconds:.1f} s; {each:.1f} µs an element on each of {cores} cores"
    row("`scan --exact`", cost, "plain mpmath", f"{theirs:.1f} µs", f"{theirs / each:.1f}x faster")


def probe(_, repeats):
    (ours,) = side_by_side(repeats, lambda: bndiag("probe", *CPU))
    print(f"| `probe` | {ours} | | |")
