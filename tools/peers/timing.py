"""Times a peer on the GPU by the method of `pullback bench`. Runs in a process of its own."""

import gc
import importlib.metadata
import statistics
import traceback
from collections.abc import Callable

import torch
import torch._inductor.config

from . import tuning
from .cases import Case, Peer
from .processes import describe
from .results import PeerTiming
from .workload import Workload, build

WARM_UPS, REPEATS, FLUSH_BYTES = 3, 20, 256 << 20

# A choice of kernel that was made while other processes had the card must not reach a timed run.
torch._inductor.config.autotune_local_cache = False


def median_ms(run: Callable[[], object]) -> float:
    flush = torch.empty(FLUSH_BYTES // 4, device="cuda")
    times: list[float] = []
    for _ in range(REPEATS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        run()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times)


def replayed_ms(run: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    for _ in range(WARM_UPS):
        graph.replay()
    return median_ms(graph.replay)


def version(package: str) -> str:
    if package == "cudnn":
        number = torch.backends.cudnn.version()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    return importlib.metadata.version(package)


def measure(peer: Peer, workload: Workload) -> PeerTiming:
    """The better of plain calls and a CUDA graph."""
    for _ in range(WARM_UPS - 1):
        workload.run()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    workload.run()
    peak_mib = torch.cuda.max_memory_allocated() / 2**20
    timing = PeerTiming(
        name=peer.name,
        versions={package: version(package) for package in peer.packages},
        peak_mib=peak_mib,
        plain_ms=median_ms(workload.run),
        evidence=workload.verify(),
    )
    if workload.capture:
        try:
            graph_ms = replayed_ms(workload.run)
            timing.evidence = workload.verify()
            timing.graph_ms = graph_ms
        except RuntimeError as error:
            traceback.print_exc()
            timing.graph_error = describe(error)
    return timing


def time_case(case: Case) -> tuple[str, dict[str, PeerTiming]]:
    """The card's name, and a timing for each phase."""
    assert case.peer
    tuning.shorten_trials()
    timings = {}
    for phase in case.phases:
        # The default stream cannot be captured, and autograd remembers the stream of each leaf.
        with torch.cuda.stream(torch.cuda.Stream()):
            timings[phase] = measure(
                case.peer, build(case.peer, phase, case.sizes, "cuda")
            )
    return torch.cuda.get_device_name(), timings


def warm_case(case: Case, share: int) -> None:
    """Leaves one share of the case's kernels in the compilers' caches on disk."""
    torch._inductor.config.compile_threads = 1  # the other cases have the other cores
    tuning.compile_share(share, case.warm_shares)
    for part in case.by_peer():
        assert part.peer
        for phase in part.phases:
            build(part.peer, phase, case.sizes | case.warm_sizes, "cuda").run()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
