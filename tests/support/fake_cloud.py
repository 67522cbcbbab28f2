"""A fake Google Cloud for the launch scripts, built on the executables in tests/launch/fakes."""

import fcntl
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
FAKES_DIRECTORY = REPOSITORY_ROOT / "tests/launch/fakes"


class FakeCloud:
    """A checkout that holds the scripts, and a pod of two workers behind a fake gcloud."""

    def __init__(self, directory):
        self.checkout = directory / "my checkout"
        self.directory = directory / "cloud"
        self.temporary_directory = directory / "tmp"
        shutil.copytree(REPOSITORY_ROOT / "launch", self.checkout / "launch")
        self.directory.mkdir()
        self.temporary_directory.mkdir()
        self.homes = [self.directory / "worker0", self.directory / "worker1"]
        self.env = {
            "PATH": f"{FAKES_DIRECTORY}:{os.environ['PATH']}",
            "HOME": str(directory),
            "TMPDIR": str(self.temporary_directory),
            "CLOUD": str(self.directory),
            "TPU_PROJECT": "project",
            "TPU_ZONE": "zone",
            "TPU_NAME": "pod",
            "TPU_TYPE": "v6e-16",
            "TPU_POLL_SECONDS": "0",
            "TPU_RESTART_SECONDS": "0",
        }
        self.run_git("init")
        self.run_git("add", "launch")
        self.write_files(plan="0")

    def run_git(self, *arguments):
        subprocess.run(["git", *arguments], cwd=self.checkout, env=self.env, check=True, capture_output=True)

    def write_files(self, **files):
        for name, text in files.items():
            (self.directory / name).write_text(text + "\n")

    def run_script(self, script, *arguments, status=0, timeout=60, **settings):
        result = subprocess.run(
            [self.checkout / "launch" / f"{script}.sh", *arguments],
            env=self.env | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def get_calls(self, verb=None):
        path = self.directory / "calls"
        calls = [call.split("\0")[2:-1] for call in path.read_text().split("\1\0")[:-1]] if path.exists() else []
        return [call for call in calls if verb in (None, call[1])]

    def get_start_counts(self):
        return [(home / "starts").stat().st_size if (home / "starts").exists() else 0 for home in self.homes]

    def get_running_homes(self):
        return [home for home in self.homes if _is_locked(home / "tact/lock")]

    def wait_until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def kill_workers(self):
        for home in self.get_running_homes():
            os.killpg(int((home / "tact/group").read_text()), signal.SIGKILL)

    def run_to_end(self, *arguments, **settings):
        output = self.run_script("start", *arguments, **settings)
        self.wait_until(lambda: not self.get_running_homes())
        return output


def _is_locked(path):
    if not path.exists():
        return False
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
