"""Running the probes on each backend and device, in child processes."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from bndiag.errors import BndiagError
from bndiag.options.settings import Settings
from bndiag.probing.judging import not_run
from bndiag.probing.worker import ProbeJob, tell_probes
from bndiag.records import Probe, Report
from bndiag.supervise import Child, Crash
from bndiag.version import __version__

_USUAL = ("torch", "onnxruntime")
_MOST_CRASHES = 5
"""Each costs a new process, which imports torch again."""
_SECONDS = 600
"""For all the cases of a job, with room for a kernel that is compiled for each."""
_LEAST_COVERAGE = 1 / 16
"""One float type at ranks 2 to 5 gives nearly three times as much."""


def probe_kernels(kernel: str | None, settings: Settings) -> Report:
    import torch

    from bndiag.runtimes.devices import choose_device, device_name

    if kernel is not None and ":" not in kernel:
        raise BndiagError(f"--kernel {kernel}: write it as package.module:function")
    if kernel and settings.provider:
        raise BndiagError("choose one of --kernel and --provider")
    if not kernel and (settings.provider or settings.backend not in ("auto", *_USUAL)):
        return _probe_other_runtime(settings)
    best = choose_device(settings.device)
    devices = list(dict.fromkeys(["cpu", str(best)] if settings.device == "auto" and not kernel else [str(best)]))
    backends = [kernel] if kernel else [name for name in _USUAL if settings.backend in ("auto", name)]
    jobs = [ProbeJob(backend, device) for backend in backends for device in devices]
    jobs += [replace(job, cudnn=False) for job in jobs if job.backend == "torch" and job.device != "cpu"]
    jobs += [replace(job, flush=True) for job in jobs if job.device == "cpu" and not kernel]
    probes: list[Probe] = []
    # One job at a time on a GPU, since one of the probes is timed.
    with ThreadPoolExecutor(os.cpu_count()) as cpus, ThreadPoolExecutor(1) as gpu:
        for done, future in enumerate([(cpus if job.device == "cpu" else gpu).submit(_run, job) for job in jobs]):
            settings.progress("backends", done, len(jobs))
            probes += future.result()
    for backend in backends if settings.device != "auto" or kernel else ():
        probes += _check_coverage([probe for probe in probes if probe.backend == backend], required=bool(kernel))
    if settings.device == "auto" and best.type == "cpu" and not kernel:
        absent = (Probe(name="matrix", backend=backend, device="cuda", status="skipped") for backend in backends)
        probes += [replace(probe, note="there is no working CUDA GPU") for probe in absent]
    versions = {"bndiag": __version__, "torch": str(torch.__version__)}
    if "onnxruntime" in backends:
        import onnxruntime

        versions["onnxruntime"] = onnxruntime.__version__
    if name := device_name(best):
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version()), "gpu": name}
    return probe_report(probes, versions)


def _probe_other_runtime(settings: Settings) -> Report:
    """A provider or a `Backend`, each of which has one device."""
    from bndiag.runtimes.backends.adapter import BackendRuntime
    from bndiag.runtimes.devices import CPU
    from bndiag.runtimes.program import Target
    from bndiag.runtimes.runtime import runtime_for

    backend = "onnxruntime" if settings.provider else settings.backend
    runtime = runtime_for(runtime_for(Target(backend, CPU, CPU, "fp32")).settled(settings))
    if not (settings.provider or isinstance(runtime, BackendRuntime)):
        raise BndiagError(f"probe cannot run {backend} itself; use --kernel, or --export and --check")
    settings.progress("backends", 0, 1)
    probes = _run(ProbeJob(backend, str(runtime.target.device), provider=settings.provider, place=runtime.place()))
    return probe_report(
        probes + _check_coverage(probes, required=False), {"bndiag": __version__, backend: runtime.version()}
    )


def _check_coverage(probes: list[Probe], required: bool) -> list[Probe]:
    """A runtime that was asked for must run something, and a user's kernel enough to mean something."""
    forward = [probe for probe in probes if probe.direction == "forward"]
    ran, first = sum(probe.status in ("pass", "fail") for probe in forward), forward[0]
    if not any(probe.error is not None for probe in forward):
        reasons = Counter(probe.note for probe in forward)
        raise BndiagError(
            f"no probe could be run with {first.backend} on {first.device} ({reasons.most_common(1)[0][0]})"
        )
    if not required or ran >= _LEAST_COVERAGE * len(forward):
        return []
    note = f"it ran only {ran} of {len(forward)} cases, too few to vouch for it; test those with --export and --check"
    return [Probe(name="coverage", backend=first.backend, device=first.device, status="fail", note=note)]


def probe_report(probes: list[Probe], versions: dict[str, str]) -> Report:
    if not any(probe.status in ("pass", "fail") and probe.error is not None for probe in probes):
        reason = next((probe.note for probe in probes if probe.note), "no results")
        raise BndiagError(f"no probe could be run ({reason})")
    return Report(command="probe", probes=tuple(probes), versions=versions)


def _run(job: ProbeJob) -> list[Probe]:
    """After a crash, that case has failed, and a new process goes on with the next."""
    cases, probes, crashes = job.cases(), list[Probe](), 0
    while job.first < len(cases):
        finished, problem = _child(job)
        probes += [probe for case in finished for probe in case]
        if (stopped := job.first + len(finished)) == len(cases):
            break
        crashes += 1
        left = cases[stopped : None if crashes == _MOST_CRASHES else stopped + 1]
        probes += [replace(probe, status="fail") for probe in not_run(left[0], job.label, job.where, problem)]
        for case in left[1:]:
            probes += not_run(case, job.label, job.where, "the kernel crashed too often")
        job = replace(job, first=stopped + len(left))
    return probes


def _child(job: ProbeJob) -> tuple[list[list[Probe]], str]:
    """The probes of each case that it finished, and how it ended."""
    finished: list[list[Probe]] = []
    try:
        with closing(Child()) as child:
            child.call(tell_probes, job, seconds=_SECONDS, listener=finished.append)
    except Crash as crash:
        return finished, f"it {crash}"
    return finished, ""
