"""The paper's run at its real shapes: planned, lowered for TPUs, and compiled for 8 CPU devices."""

import math
import re
import sys

import jax
import jax.numpy as jnp
import pytest

from tact_jax.cli.main import main
from tact_jax.engine import step_functions
from tact_jax.model.checkpoint import Checkpoint
from tact_jax.model.config import read_config
from tact_jax.model.fused_attention import FusedAttention
from tact_jax.model.presets import MODEL_PRESETS
from tact_jax.training.planning.machines import MACHINES, Machine
from tests.support.programs import Programs, make_paper_plan


@pytest.mark.parametrize("machine", MACHINES)
def test_paper_run_fits_each_builtin_machine(machine, capsys):
    assert main(["plan", "--gin_file=paper.gin", f"--gin_file=machines/{machine}.gin", f"--machine={machine}"]) == 0
    output = capsys.readouterr().out
    assert "estimate, not a measurement" in output
    assert int(re.search(r"(\d+) of a batch's 16", output)[1]) >= 4


def test_plan_refuses_different_tokenizers(models, capsys):
    pair = [f"--student={models.make_action_model(0)}", f"--teacher={models.make_random_model('qwen3_5')}"]
    assert main(["plan", f"--gin_file={models.write_gin_file()}", *pair]) == 2
    assert "must read the same tokens" in capsys.readouterr().err


def test_max_pack_tokens_follows_turn_count_not_context():
    config, plan = make_paper_plan("v6e-8")
    assert (config.max_context, plan.max_pack_tokens) == (40_960, 8192)
    assert make_paper_plan("v6e-8", bindings=["MAX_TURNS = 100"])[1].max_pack_tokens == 2 * (600 + 100 * 60)


def test_weight_bytes_match_published_sizes():
    allocations = make_paper_plan("h200")[1].allocations
    assert (allocations["student weights"], allocations["teacher weights"]) == pytest.approx(
        (8.41e9, 53.79e9), rel=2e-3
    )
    assert allocations["adapter and optimiser"] == 12 * 64_929_792
    assert make_paper_plan("h100")[1].allocations["teacher weights"] == pytest.approx(
        53.79e9 / 2 + 2 * 248_320 * 5120, rel=2e-3
    )


@pytest.mark.real_data
@pytest.mark.parametrize("name", MODEL_PRESETS)
def test_presets_equal_real_configs(data, name):
    assert MODEL_PRESETS[name] == read_config(data / "models" / re.split("[/@]", name)[1])


def test_oversized_run_is_refused_before_weights_load(models, tmp_path, monkeypatch, capsys):
    assert main(["plan", "--gin_file=paper.gin", "--machine=gpu-24gb"]) == 2
    assert re.search(r"teacher weights \(50.1\).*teacher_int8", capsys.readouterr().err)
    monkeypatch.delattr(Checkpoint, "load_model")
    monkeypatch.setattr(Machine, "detect_local", lambda: Machine("this machine", memory=2**20))
    assert main(["train", f"--gin_file={models.write_gin_file()}", f"--run_dir={tmp_path}"]) == 2
    assert "The run needs" in capsys.readouterr().err


@pytest.fixture
def tokamax_cross_compile():
    import tokamax

    with tokamax.config.cross_compile(True):
        yield


@pytest.mark.parametrize(
    "machine", ["v5litepod-8", "v5p-8", pytest.param("v6e-16", marks=[pytest.mark.reference, pytest.mark.slow])]
)
def test_every_program_lowers_for_a_tpu(machine, monkeypatch, request):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    config, plan = make_paper_plan(machine)
    device = plan.mesh.abstract_device
    if machine == "v6e-16":
        request.getfixturevalue("tokamax_cross_compile")
    fused = FusedAttention.for_device(plan.student.config, plan.mesh, jnp.bfloat16, device)
    programs = Programs(config, plan)
    lowered_names = set()
    with jax.sharding.use_abstract_mesh(plan.mesh):
        for name, program, arguments in (
            *programs.iter_engine_programs("student"),
            *programs.iter_engine_programs("teacher"),
            *programs.iter_update_programs(fused),
            *programs.iter_evaluation_programs(),
        ):
            text = program.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
            assert ("tpu_custom_call" in text) == (name in ("_run_layer_group", "extend", "decode"))
            assert ("fused_conv1d_gdn" in text) == (machine == "v6e-16" and name in ("extend", "decode"))
            lowered_names |= {name, program.__name__}
    modules = [
        module for name, module in sys.modules.items() if name.startswith("tact_jax") and ".kernels." not in name
    ]
    jitted_names = {
        member.__name__
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type(step_functions.run_head))
    }
    assert len(jitted_names) > 10
    assert jitted_names <= lowered_names


def compile_program(program, arguments):
    """Returns the bytes of the arguments on one device, and the HLO text."""
    compiled = program.lower(*arguments).compile()
    return compiled.memory_analysis().argument_size_in_bytes, compiled.as_text()


def find_collective_shapes(hlo_text):
    outputs = re.findall(r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\(", hlo_text)
    shapes = (shape for output in outputs for shape in re.findall(r"\[([\d,]*)\]", output))
    return {tuple(map(int, filter(None, shape.split(",")))) for shape in shapes}


def test_on_8_devices_memory_matches_the_plan_and_collectives_carry_only_activations(use_profile, monkeypatch):
    use_profile("portable")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    config, plan = make_paper_plan("v6e-8", lambda config, devices: config.mesh.build_mesh())
    programs = Programs(config, plan)
    assert plan.mesh.shape == {"data": 1, "tensor": 8}

    for role in ("student", "teacher"):
        model = getattr(plan, role)
        # How often each program's arguments are in memory. Tied embeddings are already an argument of the head.
        counts = {
            "decode": len(model.weights.layer_groups),
            "head": 1,
            "embed": 0 if model.config.tie_word_embeddings else 1,
        }
        weight_shapes = {array.shape for array in model.weights.arrays if array.ndim == 2}
        measured_bytes = 0
        for name, program, arguments in programs.iter_engine_programs(role):
            if name not in counts:
                continue
            argument_bytes, hlo_text = compile_program(program, arguments)
            measured_bytes += counts[name] * argument_bytes
            shapes = find_collective_shapes(hlo_text)
            assert shapes
            assert max(map(math.prod, shapes)) <= 128 * model.config.hidden_size  # The hidden states of 128 rows.
            assert not shapes & (weight_shapes | {shape[::-1] for shape in weight_shapes})
        planned_bytes = plan.allocations[f"{role} weights"] + plan.allocations[f"{role}'s cache"]
        if role == "student":
            planned_bytes += plan.allocations["adapter for sampling"]
        assert measured_bytes == pytest.approx(planned_bytes, rel=0.05)

    # The optimizer step's arguments are the adapter, two moments and the gradient.
    step = next(
        (program, arguments) for name, program, arguments in programs.iter_update_programs(None) if name == "step"
    )
    assert compile_program(*step)[0] == pytest.approx(4 / 3 * plan.allocations["adapter and optimiser"], rel=0.01)
