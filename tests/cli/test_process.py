"""What a command does as a process: its streams, its signals, and the directory names that it accepts."""

import logging
import os
import random
import signal
import subprocess
import sys
import unicodedata

import pytest

from tact_jax.cli import report, terminal
from tact_jax.cli.main import main
from tact_jax.cli.streams import escape_lines
from tact_jax.report.tables import Table

ESCAPE_CODES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"
ESCAPED = r"\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


def test_escaping_removes_all_control_characters_and_keeps_other_text():
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(chr(generator.randrange(0x100)) for _ in range(20))
        assert {character for character in escape_lines(text) if unicodedata.category(character) == "Cc"} <= {
            "\n",
            "\t",
        }
    text = "a\tb\né\u00a0日本語 👩\u200d💻 \\"
    assert escape_lines(text) == text


def test_errors_are_escaped(tmp_path, capsys):
    assert main(["audit", str(tmp_path / ESCAPE_CODES)]) == 2
    assert ESCAPED in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["audit", "run", ESCAPE_CODES])
    assert ESCAPED in capsys.readouterr().err


def test_every_output_path_is_escaped_on_a_terminal_and_styles_still_work(monkeypatch, capsys, caplog):
    def print_to_all_streams(options):
        print(ESCAPE_CODES)
        logging.getLogger("library").warning("%s", ESCAPE_CODES)
        terminal.make_console().print(ESCAPE_CODES)
        terminal.print_tables([Table(ESCAPE_CODES, [ESCAPE_CODES], [[ESCAPE_CODES]], [ESCAPE_CODES])])
        terminal.make_console(stderr=True).print(ESCAPE_CODES)
        with terminal.show_progress_bar(f"[/bold]{ESCAPE_CODES}") as show_progress:
            show_progress(1, 2)
        return 0

    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(report, "run", print_to_all_streams)
    assert main(["report", "run"]) == 0
    stdout, stderr = capsys.readouterr()
    assert stdout.count(ESCAPED) == 6
    assert stderr.count(ESCAPED) >= 2
    assert "\x1b[1m" in stdout
    assert caplog.messages == [ESCAPED]
    assert not any(code in stdout + stderr for code in ("\x1b]", "\x1b[2J", "\x07", "\x9b", "\u202e"))


def test_a_run_in_a_directory_with_special_characters_resumes_and_stays_inside_it(models, tmp_path, capsys):
    name = f"back\\slash [1]*?#%20{{a,b}} a:b|é\n{ESCAPE_CODES}"
    options = [f"--gin_file={models.write_gin_file()}"]
    for update_count in (1, 2):
        assert main(["train", *options, f"--run_dir={tmp_path / name}", f"--max_updates={update_count}"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == [name]
    renamed_run = (tmp_path / name).rename(tmp_path / "renamed")
    assert main(["export", str(renamed_run), str(tmp_path / name), "--step=2"]) == 0
    assert (tmp_path / name / "adapter_model.safetensors").is_file()
    assert "\x1b" not in "".join(capsys.readouterr())


def start_command(body):
    """Starts a process whose `tact report` runs the statements in `body`."""
    program = f"""
import concurrent.futures, contextlib, signal, sys, time
from tact_jax.cli import main, report, sigterm
def run(options):
    {body}
report.run = run
sys.exit(main.main())
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program, "report", "run"], text=True, **pipes)


@pytest.mark.parametrize(
    ("body", "timeout_seconds"),
    [
        ("concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600); print(flush=True); time.sleep(600)", 600),
        ("\n    try: print(flush=True); time.sleep(600)\n    finally: time.sleep(600)", 0.1),
        ("import hashlib; print(flush=True); hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)", 0.1),
    ],
    ids=["blocked thread", "blocked cleanup", "native call"],
)
def test_sigterm_ends_a_blocked_command(body, timeout_seconds):
    with start_command(f"sigterm.TIMEOUT_SECONDS = {timeout_seconds}\n    {body}") as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            stderr = process.communicate(timeout=15)[1]
        finally:
            process.kill()
    assert process.returncode == os.EX_TEMPFAIL
    assert stderr.startswith("Stopped by SIGTERM")


def test_a_closed_pipe_ends_a_command_silently():
    with start_command("while True: print('line')") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


def test_the_traceback_of_a_bug_is_escaped():
    with start_command(f"raise KeyError from RuntimeError({ESCAPE_CODES!r})") as process:
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert f"RuntimeError: {ESCAPED}" in stderr
    assert "\x1b" not in stderr
