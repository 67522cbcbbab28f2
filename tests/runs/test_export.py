import functools
import json
import resource
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tact_jax.cli.main import main
from tact_jax.errors import UserError
from tact_jax.runs.agents import AgentCheckpoint
from tact_jax.runs.export import export
from tact_jax.runs.staging import stage_output
from tests.fixtures import extract_format_version_1
from tests.support import oracle, tiny
from tests.support.runs import CALL, write_run


def test_merge_matches_reference_scores_and_reports_rounding(models, tmp_path, capsys):
    first, last = write_run(models, "qwen3_5", tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "last"), "--merge"]) == 0
    assert "In bfloat16, which vLLM casts to" in capsys.readouterr().out
    exact = export(tmp_path / "run", tmp_path / "first", step=1, merge="float32")
    np.testing.assert_allclose(oracle.compute_logprobs(tmp_path / "last", *CALL), last, atol=1e-4)
    np.testing.assert_allclose(oracle.compute_logprobs(tmp_path / "first", *CALL), first, atol=1e-4)
    rounded = export(tmp_path / "run", tmp_path / "bf16", step=1, merge="bfloat16")
    assert 1000 * exact.error_norm < rounded.error_norm < rounded.update_norm == exact.update_norm
    assert exact.bfloat16_error_norm == rounded.error_norm


def test_qwen_adapter_has_multimodal_keys_and_bad_arguments_are_rejected(models, tmp_path):
    write_run(models, "qwen3_5", tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out")
    keys = safetensors.numpy.load_file(tmp_path / "out/adapter_model.safetensors")
    assert keys["base_model.model.model.language_model.layers.2.linear_attn.in_proj_qkv.lora_B.weight"].shape == (96, 4)
    assert len(json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]) == 12
    assert "private goal" in (tmp_path / "out/prompts/act_system.jinja").read_text()
    for message, name, options in [
        ("not empty", "out", {}),
        ("no step 3", "new", {"step": 3}),
        ("not the student", "new", {"student": str(models.make_action_model(0))}),
    ]:
        with pytest.raises(UserError, match=message):
            export(tmp_path / "run", tmp_path / name, **options)


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "run"
    write_run(models, "qwen3_5", path)
    return path


@pytest.mark.parametrize("name", [".", "../link"])
def test_export_fills_an_existing_directory_with_uniform_modes(run, tmp_path, monkeypatch, name):
    directory = tmp_path / "empty"
    (directory / "lost+found").mkdir(parents=True)  # As at the root of a mounted disk.
    (tmp_path / "link").symlink_to(directory)
    inode = directory.stat().st_ino
    monkeypatch.chdir(directory)
    export(run, name, merge="float32")
    assert directory.stat().st_ino == inode
    assert not list(directory.glob(".*"))
    assert len({file.stat().st_mode for file in directory.iterdir() if file.is_file()}) == 1
    assert AgentCheckpoint.from_name(str(directory)).export_record["step"] == 2


def test_failed_write_gives_one_message_and_leaves_nothing(run, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Above an adapter's size, below a shard's.
    try:
        status = main(["export", str(run), str(tmp_path / "out"), "--merge"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "Cannot write" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_merge_checks_free_space_first(run, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    monkeypatch.delattr(safetensors.numpy, "load_file")
    with pytest.raises(UserError, match="The merged model needs 1 MiB"):
        export(run, tmp_path / "out", merge="float32")


def test_export_replaces_stale_staging_directory_and_rejects_concurrent_export(run, tmp_path):
    with stage_output(tmp_path / "out", ()) as staged:
        (staged / "half.safetensors").touch()
        shutil.copytree(tmp_path / "out", tmp_path / "killed")
        with pytest.raises(UserError, match="Another live process is exporting"):
            export(run, tmp_path / "out")
    export(run, tmp_path / "killed")
    assert not list((tmp_path / "killed").rglob("half*"))
    assert not list((tmp_path / "killed").glob(".*"))


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_transformers_and_peft_load_the_export(models, tmp_path, family):
    import peft
    import transformers

    from benchmarks.transformers_baseline import compute_logprobs

    expected = write_run(models, family, tmp_path / "run")[-1]
    adapter = str(tmp_path / "adapter")
    export(tmp_path / "run", adapter)
    export(tmp_path / "run", tmp_path / "merged", merge="float32")
    loaded = [peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")]
    multimodal = [transformers.Qwen3_5ForConditionalGeneration] if family == "qwen3_5" else []
    for model_class in (transformers.AutoModelForCausalLM, *multimodal):
        load = functools.partial(model_class.from_pretrained, dtype="float32")
        loaded.append(peft.PeftModel.from_pretrained(load(models.make_random_model(family)), adapter))
        loaded += [
            load(adapter),
            model_class.from_pretrained(tmp_path / "merged"),
            load(models.make_random_model(family)),
        ]
        loaded[-1].load_adapter(adapter)
    for model in loaded:
        (scores,) = compute_logprobs(model, [{"prompt_ids": CALL[0], "token_ids": CALL[1]}])
        np.testing.assert_allclose(scores.detach(), expected, atol=1e-4)


@pytest.mark.reference
def test_export_keeps_untied_head_and_amended_template(models, tmp_path):
    import transformers

    from benchmarks.transformers_baseline import compute_logprobs

    student = shutil.copytree(models.make_random_model("llama"), tmp_path / "student")
    (student / "config.json").write_text(json.dumps(tiny.FAMILIES["llama"] | {"tie_word_embeddings": True}))
    (student / "chat_template.jinja").write_text("{{ messages[-1].content }}<think>")
    call = [{"prompt_ids": CALL[0], "token_ids": CALL[1]}]
    reference = transformers.AutoModelForCausalLM.from_pretrained(student, dtype="float32")
    np.testing.assert_array_equal(tiny.load_model(student).weights.lm_head, reference.lm_head.weight.detach())

    expected = write_run(models, "llama", tmp_path / "run", student)[-1]
    export(tmp_path / "run", tmp_path / "merged", merge="float32")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(compute_logprobs(merged, call)[0].detach(), expected, atol=1e-4)
    assert not merged.config.tie_word_embeddings
    messages = [{"role": "system", "content": "Play."}, {"role": "user", "content": "Hi."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt == "Play.\n\nHi.<think>\n\n</think>\n\n"


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_generate_stops_at_end_of_turn(tmp_path):
    import peft
    import torch
    import transformers

    root = extract_format_version_1(tmp_path)
    export(root / "run", root / "merged", merge="float32")
    export(root / "run", root / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "adapter")
    inputs = tokenizer("Hello", return_tensors="pt") | {"max_new_tokens": 200}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(root / "adapter")
    adapted.generation_config = transformers.GenerationConfig.from_pretrained(root / "adapter")
    torch.manual_seed(0)
    for model in (adapted, transformers.AutoModelForCausalLM.from_pretrained(root / "merged")):
        output = model.generate(**inputs)
        text = tokenizer.decode(output[0])
        assert text.endswith("<|im_end|>")
        assert text.count("<|im_end|>") == 1


@pytest.mark.real_data
def test_adapter_export_has_the_tokenizer_class_of_qwen3_5(models, data, tmp_path):
    import transformers

    student = shutil.copytree(models.make_random_model("qwen3_5"), tmp_path / "student")
    published = json.loads((data / "models/Qwen3.5-4B/tokenizer_config.json").read_text())
    settings = json.loads((student / "tokenizer_config.json").read_text())
    (student / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": published["tokenizer_class"]})
    )
    write_run(models, "qwen3_5", tmp_path / "run", student)
    export(tmp_path / "run", tmp_path / "adapter")
    expected, actual = (
        transformers.AutoTokenizer.from_pretrained(directory).backend_tokenizer.pre_tokenizer.pre_tokenize_str("नमस्ते")
        for directory in (student, tmp_path / "adapter")
    )
    assert actual == expected
    assert len(actual) == 1
    assert AgentCheckpoint.from_name(str(tmp_path / "adapter")).adapter
