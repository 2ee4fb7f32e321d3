import copy
import itertools
import math

import pytest
import torch
from torch import nn

import fastdp
from fastdp._cli import calls, check
from fastdp._containers import tensors_in
from fastdp.kernels import reference
from fastdp.kernels.kernel import Kernel
from fastdp.ops import backends
from fastdp.ops._tuning import comparison, miniature, synthetic
from fastdp.ops._tuning.shape_classes import classify
from fastdp.ops._tuning.tuner import ELEMENT_LIMITS, Tuner

CPU = torch.device("cpu")
NORMS, SUM = "linear_ghost_norms", "linear_clipped_sum"
pytestmark = pytest.mark.filterwarnings("error:fastdp dropped")


class Bench:
    """A tuner whose clock moves only when a kernel runs, by that kernel's cost."""

    def __init__(self, name=NORMS, **costs):
        self.name, self.costs, self.now = name, costs | {"torch": costs.get("torch", 2e-3)}, 0.0
        self.runs = dict.fromkeys(self.costs, reference.KERNELS[name].run)
        self.seen = []
        self.tuner = Tuner(lambda: self.now)

    def _kernel(self, backend):
        def run(*args):
            self.now += self.costs[backend]
            self.seen.append(args)
            return self.runs[backend](*args)

        return Kernel(run)

    def __call__(self, *args):
        """The backend that ran. `tuned` says whether anything else ran too."""
        self.seen.clear()
        candidates = [(backend, self._kernel(backend)) for backend in self.costs]
        backend, self.result = self.tuner.run(self.name, CPU, candidates, args)
        self.tuned = len(self.seen) > 1
        return backend


def rows(B=4, T=6, d=9, p=7, dtype=torch.float32):
    return torch.randn(B, T, d, dtype=dtype), torch.randn(B, T, p, dtype=dtype)


def call_of(kernel, made):
    return next(call.args for call in made if call.kernel == kernel)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("native", "triton", "winner"),
    [(1e-3, 3e-3, "native"), (1.5e-3, 1e-3, "triton"), (3e-3, 4e-3, "torch")],
)
def test_the_fastest_wins_and_is_remembered(native, triton, winner):
    bench = Bench(native=native, triton=triton)
    assert bench(*rows()) == winner and bench.tuned
    bench.costs[winner] = 1.0
    assert bench(*rows()) == winner and not bench.tuned


def test_slow_kernels_are_timed_for_one_round():
    bench = Bench(triton=10.0)
    assert bench(*rows()) == "torch"
    # One call to check it, one to compile it for the real sizes, and a round of three.
    assert bench.now // 10 == 5


def test_candidates_are_timed_at_the_real_widths_and_lengths(monkeypatch):
    monkeypatch.setattr("fastdp.ops._tuning.tuner.ELEMENT_LIMITS", (4000,))
    monkeypatch.setattr("fastdp.ops._tuning.tuner.TIMED_ELEMENT_LIMITS", (200_000,))
    bench, layers = Bench("grouped_ghost_norms", triton=1e-3), [(70, 300, 90), (70, 90, 130)] * 2
    a, g = zip(*(rows(16, *layer) for layer in layers), strict=True)
    bench(list(a), list(g), [False] * 4)
    checked, *timed, _ = ([x.shape for x in tensors_in(args)] for args in bench.seen)
    assert max(map(max, checked)) < 70
    assert len(timed) > 10 and all(shapes == [(4, *x.shape[1:]) for x in a + g] for shapes in timed)


def test_a_variant_may_win_and_is_checked_like_any_kernel():
    now, ran = [0.0], []

    def costing(label, seconds, scale=1):
        def run(a, g):
            now[0] += seconds
            ran.append(label)
            return _norms(a, g) * scale

        return Kernel(run)

    variants = (("wide", costing("wide", 1e-4)), ("wrong", costing("wrong", 1e-6, 0.5)))
    triton = costing("first", 1e-3)._replace(variants=variants)
    candidates = [("triton", triton), ("torch", costing("torch", 1e-2))]
    with pytest.warns(RuntimeWarning, match="dropped the triton wrong kernel"):
        backend, _ = Tuner(lambda: now[0]).run(NORMS, CPU, candidates, rows())
    assert (backend, ran[-1]) == ("triton", "wide")


def test_a_gpu_is_timed_by_events_on_the_stream_that_does_the_work(monkeypatch):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            log.append(stream)

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, end):
            return 250.0

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    kernel = Kernel(lambda: log.append("work"))
    assert Tuner()._timed(torch.device("cuda:1"), kernel, ()) == 0.25
    assert log == ["stream of cuda:1", *["work"] * 3, "stream of cuda:1", "wait"]


def test_poisson_batches_and_lengths_settle():
    bench, tunings = Bench(triton=1e-3), 0
    for B, T in itertools.product((64, 63, 65, 49, 81, 128, 127), (16, 17, 32, 33, 5)):
        bench(*rows(B, T))
        tunings += bench.tuned
    assert tunings == 1
    for T in [*range(1, 300), 16, 64, 65, 64, 65]:
        bench(*rows(17, T, 9, 7))
        tunings += bench.tuned
    assert tunings <= 5 and not bench.tuned


def test_other_classes_are_tuned_anew():
    bench = Bench(triton=1e-3)
    a, g = rows()
    others = [rows(d=10), rows(T=1), rows(T=99), rows(B=99), rows(dtype=torch.bfloat16)]
    for args in [(a, g), (a.mT.contiguous().mT, g), *others]:
        bench(*args)
        assert bench.tuned
    with calls.using("tf32"):
        bench(a, g)
        assert bench.tuned
    bench(a, g)
    assert not bench.tuned


@pytest.mark.parametrize("name", [SUM, "grouped_clipped_sums", "kept_clipped_sums"])
def test_the_first_sum_also_settles_those_that_add_to_it(name):
    (a, g), factors = rows(), torch.rand(4)
    data = {SUM: (a, g), "grouped_clipped_sums": ([a], [g]), "kept_clipped_sums": ([a],)}[name]
    truth = a if name == "kept_clipped_sums" else g.mT @ a
    truth = torch.einsum("b,b...->...", factors, truth)
    bench = Bench(name, triton=1e-3)
    bench(*data, factors, None)
    (total,) = tensors_in(sums := bench.result)
    torch.testing.assert_close(total, truth)
    assert bench(*data, factors, sums) == "triton" and not bench.tuned
    torch.testing.assert_close(total, 2 * truth)


def test_noise_is_one_class_whatever_its_key_step_and_scale():
    tensors = [torch.zeros(300)]
    first = classify("add_noise", (tensors, 1.0, 2.0, [1] * 8, 0, 0, 0.0))
    assert first == classify("add_noise", (tensors, 0.5, 64.0, [2] * 8, 7, 9, 0.0))
    assert first != classify("add_noise", (tensors, 1.0, 2.0, [1] * 8, 1, 0, 0.9))


def test_deterministic_mode_ignores_timing(deterministic):
    assert Bench(triton=1.0)(*rows()) == Bench(triton=1e-6)(*rows()) == "triton"
    bench = Bench(native=1e-6, triton=1.0)
    bench.runs["native"] = lambda a, g: torch.ones(len(a))
    with pytest.warns(RuntimeWarning, match="native"):
        assert bench(*rows()) == "triton"


def test_a_timed_choice_does_not_outlast_determinism(request):
    bench = Bench(triton=1.0)
    assert bench(*rows()) == "torch"
    request.getfixturevalue("deterministic")
    assert bench(*rows()) == "triton"


def _fails(*args):
    raise RuntimeError("out of registers")


_norms = reference.KERNELS[NORMS].run
BROKEN = {
    "raises": _fails,
    "too small": lambda a, g: _norms(a, g) * 0.999,
    "too large": lambda a, g: _norms(a, g) * 1.001,
    "skips a row": lambda a, g: _norms(a[:, 1:], g[:, 1:]),
    "rounds to bf16": lambda a, g: _norms(a.bfloat16(), g.bfloat16()),
    "NaN": lambda a, g: _norms(a, g).index_fill(0, torch.tensor(2), math.nan),
    "shape": lambda a, g: _norms(a, g)[:, None],
    "dtype": lambda a, g: _norms(a, g).double(),
    "nothing": lambda a, g: None,
}


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.parametrize("value", [0.0, math.nan])
def test_a_broken_kernel_is_dropped_once_whatever_the_data(fault, value):
    bench = Bench(triton=1e-6)
    bench.runs["triton"] = BROKEN[fault]
    with pytest.warns(RuntimeWarning, match="dropped the triton kernel linear_ghost_norms on cpu"):
        assert bench(*(x.fill_(value) for x in rows())) == "torch"
    assert bench(*rows(d=30)) == "torch" and not bench.tuned


def test_a_later_failure_falls_back():
    bench = Bench(triton=1e-6)
    bench(*rows())
    bench.runs["triton"], args = _fails, rows()
    with pytest.warns(RuntimeWarning, match="out of registers"):
        assert bench(*args) == "torch"
    assert torch.equal(bench.result, _norms(*args))


def test_a_half_written_buffer_is_not_added_to_again():
    bench, args = Bench(SUM, triton=1e-6), (*rows(), torch.ones(4), torch.zeros(7, 9))
    bench(*args)
    bench.runs["triton"] = _fails
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="out of registers"):
        bench(*args)
    assert bench(*args) == "torch"


def test_trials_leave_data_buffers_and_the_generator_alone():
    a, g = rows()
    args = (a.mT.contiguous().mT, g[..., 1:], torch.rand(4), torch.ones(9, 6).T)
    expected = reference.KERNELS[SUM].run(*args[:3], args[3].clone())
    bench, state = Bench(SUM, triton=1e-3), torch.get_rng_state()
    bench(*args)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(args[3], expected)
    assert bench.tuned
    for trial in bench.seen[:-1]:
        for made, own in zip(trial, args, strict=True):
            assert (made.shape, made.stride(), made.dtype) == (own.shape, own.stride(), own.dtype)
            assert made.data_ptr() != own.data_ptr() and not torch.equal(made, own)


def test_trials_do_not_get_the_noise_key():
    bench, key = Bench("add_noise", triton=1e-3), list(range(8))
    bench([torch.zeros(300)], 1.0, 1.0, key, 1, 0, 0.9)
    assert bench.tuned and [args[3] == key for args in bench.seen].count(True) == 1


def test_running_out_of_memory_shrinks_the_trial(monkeypatch):
    monkeypatch.setattr("fastdp.ops._tuning.tuner.ELEMENT_LIMITS", (10_000, 1000))
    bench, args = Bench(triton=1e-6), rows(B=64)

    def needs_room(a, g):
        if a is not args[0] and a.numel() > 1000:
            raise torch.OutOfMemoryError
        return _norms(a, g)

    bench.runs["triton"] = needs_room
    assert bench(*args) == "triton"


LARGE = [
    *calls.linear(torch.bfloat16, 8, 8192, 2048, 128_257, odd=True),
    *calls.linear(torch.bfloat16, 1 << 20, 1, 512, 512),
    *calls.grouped(torch.bfloat16, 512, [(128, 1280, 5120), (128, 1280, 50_257)] * 36, add=True),
    *calls.conv(torch.bfloat16, (128, 64, 1024, 1024), 64, 7, stride=2, channels_last=True),
    *calls.embedding(torch.bfloat16, 8, 8192, 2048, 128_257, padding_idx=100_000),
    *calls.row_norm(torch.bfloat16, 64, 8192, 4096),
    *calls.group_norm(torch.bfloat16, 128, 256, 1 << 20, 32),
    *calls.parameters(torch.float32, 64, [1 << 28, 5, 1 << 24], add=True),
]


@pytest.mark.parametrize("call", LARGE, ids=lambda call: call.kernel)
def test_huge_calls_get_valid_trials_of_bounded_size(call):
    for limit in (ELEMENT_LIMITS[0], 1 << 21):
        small = miniature.within(call.kernel, call.args, limit)
        assert miniature.elements(call.kernel, small) <= limit
    tiny = synthetic.like(call.kernel, miniature.within(call.kernel, call.args, 1 << 17), CPU)
    assert sum(x.untyped_storage().nbytes() for x in tensors_in(tiny)) < 1 << 25
    compare = comparison.Comparison(call.kernel, tiny)
    assert compare.error(compare.results(reference.KERNELS[call.kernel].run)) <= 1


def test_a_smaller_trial_keeps_odd_widths_and_the_layout():
    a, g = miniature.within(NORMS, LARGE[0].args, 1 << 20)
    assert g.shape[2] % 16 == 128_257 % 16
    assert a.stride(1) == 1 and g.stride(1) == g.shape[2] + 3 and g.storage_offset() == 1


def test_a_slice_of_a_huge_tensor_takes_little_memory():
    first_tokens = torch.empty(8, 1 << 20, 64, device="meta")[:, :1]
    broadcast = torch.empty(1, device="meta").expand(8, 1, 5)
    a, g = synthetic.like(NORMS, (first_tokens, broadcast), CPU)
    assert a.untyped_storage().nbytes() < 4 * a.nbytes and not a.is_contiguous()
    assert g.stride() == (0, 0, 0)


@pytest.mark.parametrize("kernel", reference.KERNELS)
def test_every_result_of_every_kernel_is_compared(kernel):
    args = synthetic.like(kernel, call_of(kernel, check.cases(torch.float32)), CPU)
    with calls.using("fp32"):
        compare = comparison.Comparison(kernel, args)
        results = compare.results(reference.KERNELS[kernel].run)
        assert compare.error(results) <= 1
        for i, result in enumerate(results):
            assert compare.error([*results[:i], result * 0.998, *results[i + 1 :]]) > 1


def test_only_kept_gradients_may_carry_tf32_rounding():
    def error(kernel, precision):
        args = synthetic.like(kernel, call_of(kernel, calls.linear(torch.float32, 4, 6, 9, 7)), CPU)
        rounded = (args[0].half().float(), args[1].half().float(), *args[2:])
        with calls.using(precision):
            compare = comparison.Comparison(kernel, args)
            return compare.error(tensors_in(reference.KERNELS[kernel].run(*rounded)))

    assert error("linear_sample_grads", "tf32") <= 1 < error("linear_sample_grads", "fp32")
    assert error(SUM, "tf32") > 1


def test_a_cancelling_sample_must_be_marked():
    a, g = args = synthetic.like(NORMS, rows(T=64, d=64, p=64), CPU)
    synthetic.cancel(NORMS, args)
    exact = (g.double().mT @ a.double()).square().sum((1, 2))
    cancelling, norms = comparison.Comparison(NORMS, args), _norms(*args)
    assert exact[0] < 1e-6 * exact[1] and -norms[0] > 2 * exact[0]
    assert cancelling.error([norms]) <= 1
    norms[0] = 0
    assert cancelling.error([norms]) > 1


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(11, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.groups, self.norm, self.head = nn.GroupNorm(2, 8), nn.LayerNorm(8), nn.Linear(8, 20)

    def forward(self, ids):
        return self.head(self.norm(self.groups(self.conv(self.table(ids).mT)).mT))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["ghost", "keep"])
@pytest.mark.parametrize(
    ("backend", "half"), [("native", False), ("triton", False), ("triton", True)]
)
def test_real_kernels_pass_their_trials_in_a_step(
    backend, half, route, device, monkeypatch, request
):
    if reason := backends.package(backend).why_missing(device):
        pytest.skip(reason)
    model, ids = EveryKind().to(device), torch.randint(11, (3, 4), device=device)

    def step(pinned):
        monkeypatch.setenv("FASTDP_BACKEND", pinned)
        own = copy.deepcopy(model)
        clipper = fastdp.Clipper(own, 0.1, routes=route)
        with torch.autocast(device, torch.bfloat16, enabled=half):
            output = own(ids)
        clipper.backward(output.float().square().mean((1, 2)))
        sgd = torch.optim.SGD(own.parameters())
        fastdp.DPOptimizer(sgd, clipper, 0.01, 3, seed=0).step()
        return [parameter.grad for parameter in own.parameters()]

    # A clock that stands still makes every race a tie, which the preferred backend wins.
    monkeypatch.setattr(backends, "tuner", Tuner(lambda: 0.0))
    monkeypatch.setattr("fastdp.ops._tuning.tuner._ROUNDS", 1)
    monkeypatch.setattr("fastdp.ops._tuning.tuner._CALLS_A_ROUND", 1)
    monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
    monkeypatch.setattr(backends, "last_used", {})
    monkeypatch.setitem(backends._PREFERENCE, device, (backend, "torch"))
    monkeypatch.setattr("fastdp.ops.tensor_cores.serve", lambda tensor: tensor.itemsize == 2)
    backends.candidates.cache_clear()
    request.addfinalizer(backends.candidates.cache_clear)
    with calls.using("fp32"):
        torch.testing.assert_close(
            step("torch"), step("auto"), rtol=1e-3, atol=2e-4 if half else 1e-6
        )
    if half:
        assert backends.last_used["conv_rows" if route == "ghost" else "conv_kept_grads"] == backend
    assert backends.last_used["kept_clipped_sums"] == backends.last_used["add_noise"] == backend


def test_a_repeated_call_is_not_classified_again_until_its_kernel_is_dropped():
    asked, fails, tuner = [], [], Tuner(lambda: 0.0)
    run = reference.KERNELS[NORMS].run
    own = Kernel(lambda *args: 1 / 0 if fails else run(*args), lambda a, g: asked.append(a) or True)

    def backend(*args):
        asked.clear()
        return tuner.run(NORMS, CPU, [("native", own), ("torch", Kernel(run))], args)[0]

    assert [(backend(*rows()), len(asked)) for _ in range(3)][-1] == ("native", 0)
    a, g = rows()
    assert backend(a.mT.contiguous().mT, g) == "native" and asked
    fails.append(True)
    with pytest.warns(RuntimeWarning, match="dropped the native"):
        assert backend(*rows()) == "torch"
    assert backend(*rows()) == "torch"
