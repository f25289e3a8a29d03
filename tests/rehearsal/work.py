"""The GPU's work, done by the CPU on the same addresses: at once, or at each replay of a graph."""

import contextlib
import threading
from functools import partial

import torch

CPU = torch.device("cpu")

_tapes = {}  # for a stream that is capturing, its work so far
_one_at_a_time = threading.RLock()  # Triton's interpreter and the CPU's generator are global


@contextlib.contextmanager
def backstage():
    """No modes, no autocast, no autograd and no transforms."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(),
    ):
        yield


def mapped(f, tree):
    """Like torch's `tree_map` on what ops take and give, but cheap."""
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([mapped(f, x) for x in tree])
    return {key: mapped(f, x) for key, x in tree.items()} if isinstance(tree, dict) else f(tree)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def _alias(x):
    if isinstance(x, torch.device):
        return CPU
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_cuda:
        return x.clone() if _tapes and x.ndim == 0 else x  # a graph holds a host scalar by value
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype, device=CPU)
    storage = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(storage, x.storage_offset(), x.shape, x.stride())


def on_host(tree):
    """CPU tensors on the memory of the CUDA ones in `tree`. Like a graph, they keep none of it alive."""
    with backstage():
        return mapped(_alias, tree)


def _tape():
    return _tapes.get(torch.cuda.current_stream().cuda_stream) if _tapes else None


def submit(job):
    """Run `job` as the current stream would."""
    if (tape := _tape()) is not None:
        tape.jobs.append(job)
        return
    with _one_at_a_time, backstage():
        job()


def _position(generator):
    with backstage():
        return generator.get_state().view(torch.int64).tolist()


def seeding(generator):
    """Wraps a job so that its random numbers depend on the CUDA generator's present seed and offset alone."""
    (seed, offset), tape = _position(generator), _tape()
    starts = (
        {generator: (seed, 0)} if tape is None else tape.starts
    )  # in a graph, offsets count from its start
    starts.setdefault(generator)

    def run(job):
        seed, start = starts[generator]
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((seed, start + offset)) % 2**32)
        try:
            job()
        finally:
            torch.default_generator.set_state(state)

    return lambda job: partial(run, job)


class _Tape:
    def __init__(self):
        self.jobs = []
        self.starts = {}  # the seed and offset of each generator in it, when a replay begins


def record_graphs():
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        with torch._C._DisableTorchDispatch():
            begin(self, *args, **kwargs)
        self.tape = _tapes[torch.cuda.current_stream().cuda_stream] = _Tape()

    def capture_end(self):
        _tapes.clear()
        with torch._C._DisableTorchDispatch():
            end(self)

    def replay_tape(self):
        self.tape.starts.update({generator: _position(generator) for generator in self.tape.starts})
        with torch._C._DisableTorchDispatch():
            replay(self)
        submit(lambda: [job() for job in self.tape.jobs])

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_tape
