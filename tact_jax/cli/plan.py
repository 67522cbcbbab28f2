"""Show a run's memory use and estimated speed on a machine, from the configs alone."""

import argparse
from typing import TYPE_CHECKING

from tact_jax.cli import arguments
from tact_jax.cli.train import add_model_arguments
from tact_jax.errors import UserError

if TYPE_CHECKING:
    from tact_jax.model.config import ModelConfig
    from tact_jax.training.config import TrainConfig
    from tact_jax.training.planning.plan import LocalPartner, Plan

EXAMPLE = "tact plan --gin_file=paper.gin --gin_file=machines/v6e-8.gin --machine=v6e-8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_gin_arguments(parser)
    machine_help = "v5litepod-8, v5p-8, v6e-8, v6e-16, h100, h200 or gpu-24gb; default: this one"
    parser.add_argument("--machine", type=str.lower, metavar="NAME", help=machine_help)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from tact_jax.cli import gin_config
    from tact_jax.training.planning.machines import MACHINES, Machine
    from tact_jax.training.planning.plan import make_plan

    if options.machine and options.machine not in MACHINES:
        raise UserError(f"There is no machine {options.machine!r}. The names are {', '.join(MACHINES)}.")
    flags = {f"TrainConfig.{role}": getattr(options, role) for role in ("student", "teacher", "partner")}
    config, _ = gin_config.read_train_config(options.gin_file, options.gin_bindings, flags)
    config.get_loss_temperature()  # Refuses the sampling settings that `train` refuses.
    student, teacher, partner = _read_model_configs(config)
    machine = MACHINES[options.machine] if options.machine else Machine.detect_local()
    mesh = config.mesh.build_abstract_mesh(machine.mock_devices) if options.machine else config.mesh.build_mesh()
    plan = make_plan(config, student, teacher, machine, mesh, partner)
    _print_memory(config, plan)
    plan.require_fit(config)
    if machine.flops:
        _print_batch_time(config, plan)
    return 0


def _read_model_configs(config: TrainConfig) -> tuple[ModelConfig, ModelConfig | None, LocalPartner | None]:
    """Returns the student, the teacher and the partner; None for one that is not local. Presets need no download."""
    from tact_jax.engine.pretrained import PretrainedModel
    from tact_jax.inference.endpoint import Endpoint
    from tact_jax.model.presets import MODEL_PRESETS
    from tact_jax.training.participants import describe_local_partner, find_partner, find_teacher

    local_names = [name for name in (config.student, config.teacher) if isinstance(name, str)]
    if all(name in MODEL_PRESETS for name in local_names) and not isinstance(config.partner, str):
        teacher_config = None if isinstance(config.teacher, Endpoint) else MODEL_PRESETS[config.teacher]
        return MODEL_PRESETS[config.student], teacher_config, None
    student = PretrainedModel.from_name(config.student)
    teacher = find_teacher(config, student)
    partner = describe_local_partner(config, student, teacher, find_partner(config, student))
    return student.config, None if isinstance(teacher, Endpoint) else teacher.config, partner


def _print_memory(config: TrainConfig, plan: Plan) -> None:
    from tact_jax.cli.terminal import print_tables
    from tact_jax.engine.settings import GIB
    from tact_jax.report.tables import Table, format_number

    mesh_shape = " x ".join(f"{size} {axis}" for axis, size in plan.mesh.shape.items())
    print(f"On {plan.machine.name}, the mesh is {mesh_shape}.")
    sizes = plan.allocations | {"total": plan.total_bytes, "available": plan.machine.memory}
    rows = [[name, format_number(size / GIB)] for name, size in sizes.items()]
    backward = "reuses the saved matmuls" if plan.max_saved_matmul_tokens else "recomputes each layer"
    notes = [
        "Weights and caches are exact. Activations are an estimate.",
        f"{plan.dialogues_in_flight} of a batch's {config.dialogues_per_batch} dialogues are in flight at once.",
        f"The update packs {plan.pack_tokens:,} tokens at a time, and its backward pass {backward}.",
    ]
    print_tables([Table("Memory per chip", ["Item", "GiB"], rows, notes)])


def _print_batch_time(config: TrainConfig, plan: Plan) -> None:
    from tact_jax.cli.terminal import print_tables
    from tact_jax.report.tables import Table, format_number
    from tact_jax.training.planning.roofline import estimate_batch_seconds

    seconds = estimate_batch_seconds(config, plan)
    rows = [[stage, format_number(value)] for stage, value in (seconds | {"total": sum(seconds.values())}).items()]
    note = (
        "This is a roofline estimate, not a measurement: peak rates, without communication, host time or remote models."
    )
    print_tables([Table("Estimated time per batch", ["Stage", "Seconds"], rows, [note])])
