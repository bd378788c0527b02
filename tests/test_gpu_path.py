"""What the GPU relies on, as far as a CPU can show it."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from support import line
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from trainer import Trainer, every_front_end

from heldout.batches.packed import Shape
from heldout.cluster import packing
from heldout.cluster.work_queue import WorkQueue
from heldout.store.claims import Holder, take
from heldout.store.packs import Journal
from heldout.store.results import read_result
from heldout.training import compiling
from heldout.training.objective import Objective
from heldout.worker.runtime import prepare_run

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
COMPILE = torch.compile


@pytest.fixture
def compile_with(monkeypatch):
    """Traces as usual, and hands the graph to a backend that is quicker than building kernels."""

    def use(backend):
        compiling._compiled.cache_clear()
        monkeypatch.setattr(torch, "compile", partial(COMPILE, backend=backend))
        return backend

    yield use
    compiling._compiled.cache_clear()


@every_front_end
def test_the_step_is_one_graph_for_200_batches_and_the_next_seed(tmp_path, compile_with, front_end):
    counter = compile_with(CompileCounterWithBackend("aot_eager"))
    for seed, steps in ((0, 200), (1, 10)):
        changes = {"rounds__first__runs": [line(["sparse"], seeds=[seed])], "hypotheses": None}
        trainer = Trainer(tmp_path, arms__sparse__front_end=front_end, train__steps=200, **changes)
        stepper = trainer.stepper(compile=True)
        for step in range(steps):
            stepper.take(step)
        assert not stepper.state.history.warnings
        assert stepper.state.history.compiled_steps >= 0.98 * steps
    assert counter.frame_count == 1


class HostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("tolist", "numpy", "cpu", "__array__"), "read on the host"
        return func(*args, **kwargs or {})


class HiddenHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), "on the host"
        return func(*args, **kwargs or {})


@every_front_end
def test_a_step_reads_no_value_on_the_host(tmp_path, front_end):
    stepper = Trainer(tmp_path, arms__sparse__front_end=front_end).stepper()
    with HostReads(), HiddenHostReads():
        stepper.take(1)
        for read in (float, bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]):
            with pytest.raises(AssertionError, match="on the host"):
                read(stepper.state.loss_sum[None])


@every_front_end
def test_the_loss_falls_under_bfloat16(tmp_path, front_end):
    trainer = Trainer(tmp_path, arms__sparse__front_end=front_end, train__steps=50, train__precision="bf16")
    state, kinds = trainer.fresh(), set()
    state.model.stack.blocks[0].feed_forward.register_forward_hook(lambda *call: kinds.add(call[2].dtype))
    first, *_, last = trainer.finish(state).history.curve
    assert kinds == {torch.bfloat16} and last.loss < 0.9 * first.loss


@every_front_end
def test_padding_to_a_fixed_shape_changes_no_gradient(tmp_path, front_end):
    trainer, chosen = Trainer(tmp_path, arms__sparse__front_end=front_end), np.arange(20)
    model, examples = trainer.fresh().model, trainer.sets["train"]
    small, large = examples.batch(chosen, CPU), examples.batch(chosen, CPU, shape := Shape(9, 48, 200))
    learning = [value for value in model.parameters() if value.requires_grad]
    assert large.shape == shape
    torch.testing.assert_close(*(torch.autograd.grad(Objective(model)(one), learning) for one in (small, large)))
    for tight in (shape._replace(rows=2), shape._replace(length=8), shape._replace(answers=20)):
        assert examples.batch(chosen, CPU, tight).shape == small.shape


def broken(graph, inputs):
    raise RuntimeError("no compiler here")


def miscompiled(graph, inputs):
    return lambda *given: [value * 1.2 for value in graph(*given)]


@pytest.mark.parametrize(("backend", "words"), [(broken, "no compiler here"), (miscompiled, "20.0% away")])
def test_a_failed_compile_gives_the_eager_run_and_a_warning(tmp_path, compile_with, backend, words):
    compile_with(backend)
    trainer = Trainer(tmp_path)
    state = trainer.finish(trainer.fresh(), compile=True)
    assert state.weights() == trainer.finish(trainer.fresh()).weights()
    assert state.history.compiled_steps == 0 and [words in text for text in state.history.warnings] == [True]


@pytest.mark.slow
def test_the_warning_is_in_the_record_and_the_report(project, heldout):
    project.write(rounds__first__runs=[line()], hypotheses=None)
    project.environment |= {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(project.folder / "cache")}
    project.train(compile=True)
    assert "In 1 run, compiling failed, so it ran eagerly" in heldout("report", "study.yaml")
    assert read_result(project.store, project.study.runs[0].id).compiled_steps == 0


def test_after_a_crash_at_start_up_the_next_attempt_is_eager(project):
    project.write(rounds__first__runs=[line()], hypotheses=None)
    run = project.study.runs[0]
    take(project.store.attempts(run.id), Holder.of(os.getpid())).end("failed", "its worker was killed by SIGSEGV")
    project.train(compile=True)
    result = read_result(project.store, run.id)
    assert result.compiled_steps == 0 and "failed before its first step" in result.warnings[0]


@pytest.mark.slow
def test_two_ranks_train_compiled_on_text(project):
    (project.folder / "text.txt").write_text("the quick brown fox " * 400)
    text = {"kind": "text", "corpus": "text.txt", "context": 16, "held_out_tokens": 320}
    losses = []
    for asked in (True, False):
        project.results = project.folder / f"results-{asked}"
        project.write(tests={"roles": text}, rounds__first__runs=[line()], hypotheses=None, train__gpus=2)
        project.train(compile=asked)
        result = read_result(project.store, project.study.runs[0].id)
        assert (result.compiled_steps, result.warnings) == (30 * asked, ())
        losses.append(result.curve[-1].loss)
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"train__micro_batches": 2}], ids=str)
def test_real_kernels_train_as_eager_code_does(tmp_path, more):
    trainer = Trainer(tmp_path, arms__sparse__front_end__refine=1, train__steps=10, **more)
    compiled, eager = (trainer.finish(trainer.fresh(), compile=asked).history for asked in (True, False))
    assert compiled.compiled_steps == 10
    assert compiled.curve[-1].loss == pytest.approx(eager.curve[-1].loss, rel=1e-3)


def test_which_runs_are_compiled(tmp_path):
    def compiles(device, asked=None, **changes):
        return compiling.should_compile(Trainer(tmp_path, **changes).run, device, asked)

    assert compiles(CUDA, train__steps=2000) and compiles(CPU, True)
    assert not (compiles(CUDA) or compiles(CPU, train__steps=2000) or compiles(CUDA, False, train__steps=2000))
    assert not compiles(CUDA, True, train__deterministic=True)


def test_deterministic_mode_lasts_for_its_own_run(tmp_path):
    for asked in (True, False):
        prepare_run(Trainer(tmp_path, train__deterministic=asked).run.train)
        assert torch.are_deterministic_algorithms_enabled() == asked


def test_a_familys_seeds_go_to_one_pack_and_one_worker(project):
    project.write(rounds__first__runs=[line(["table", "sparse"], seeds=range(3))])
    (folder,) = project.packs(compile=True)
    pack = folder.read()
    alike = [member.model_copy(update={"seconds": 10, "test": test}) for member in pack.members for test in "ab"]
    assert [len({member.family for member in one}) for one in packing.split(alike, 1, 60, 9, True)] == [2, 2]
    assert [len({member.family for member in one}) for one in packing.split(alike, 1, 60, 9, False)] == [4, 4]

    queue, workers = WorkQueue(folder, pack, Journal(folder, None)), (os.getpid(), os.getppid())
    taken = [pack.members[queue.claim_next(Holder.of(pid)).member].arm for pid in workers * 3]
    assert taken == ["sparse", "table"] * 3
